import org.apache.rocketmq.store.ha.DefaultHAService;

/**
 * RocketMQ's replication service, never started. Its port has no bind address and would listen on
 * every interface, and a broker without replicas has no use for it.
 */
public final class NoReplicas extends DefaultHAService {
    @Override
    public void start() {}

    @Override
    public void shutdown() {}
}
