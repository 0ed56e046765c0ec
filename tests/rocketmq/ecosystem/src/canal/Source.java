package canal;

import com.alibaba.otter.canal.connector.core.producer.MQDestination;
import com.alibaba.otter.canal.connector.core.util.Callback;
import com.alibaba.otter.canal.connector.rocketmq.producer.CanalRocketMQProducer;
import com.alibaba.otter.canal.instance.core.CanalInstance;
import com.alibaba.otter.canal.instance.core.CanalMQConfig;
import com.alibaba.otter.canal.instance.manager.CanalInstanceWithManager;
import com.alibaba.otter.canal.instance.manager.model.Canal;
import com.alibaba.otter.canal.instance.manager.model.CanalParameter;
import com.alibaba.otter.canal.protocol.Message;
import com.alibaba.otter.canal.server.CanalMQStarter;
import com.alibaba.otter.canal.server.embedded.CanalServerWithEmbedded;

import support.Broker;

import java.net.InetSocketAddress;
import java.util.List;
import java.util.Properties;

/** canal's server, reading the binlog into one topic through its own RocketMQ producer. */
final class Source extends CanalRocketMQProducer {
    private volatile boolean replayed;

    private Source() {}

    /** {@code position} is where in the binlog to start, as JSON. */
    static void startServer(InetSocketAddress database, String position) {
        CanalServerWithEmbedded server = CanalServerWithEmbedded.instance();
        server.setCanalInstanceGenerator(
                name -> instance(Format.valueOf(name), database, position));
        server.start();
    }

    static Source start(Format format) {
        CanalServerWithEmbedded.instance().start(format.name());
        Properties settings = new Properties();
        settings.setProperty("rocketmq.namesrv.addr", Broker.NAME_SERVER);
        settings.setProperty("rocketmq.producer.group", format.topic());
        settings.setProperty("canal.mq.flatMessage", String.valueOf(format == Format.FLAT));
        Source source = new Source();
        source.init(settings);
        new CanalMQStarter(source).start(format.name());
        return source;
    }

    /** Whether a send has failed, so that canal went back in the binlog. */
    boolean hasReplayed() {
        return replayed;
    }

    @Override
    public void send(MQDestination destination, Message message, Callback callback) {
        super.send(
                destination,
                message,
                new Callback() {
                    @Override
                    public void commit() {
                        callback.commit();
                    }

                    @Override
                    public void rollback() {
                        replayed = true;
                        callback.rollback();
                    }
                });
    }

    private static CanalInstance instance(
            Format format, InetSocketAddress database, String position) {
        CanalParameter parameters = new CanalParameter();
        parameters.setDbAddresses(List.of(database));
        parameters.setDbUsername(Main.USER);
        parameters.setDbPassword(Main.PASSWORD);
        parameters.setSlaveId(100L + format.ordinal());
        parameters.setPositions(List.of(position));
        parameters.setIndexMode(CanalParameter.IndexMode.MEMORY);
        parameters.setDetectingEnable(false);
        Canal canal = new Canal();
        canal.setId((long) format.ordinal());
        canal.setName(format.name());
        canal.setCanalParameter(parameters);

        CanalMQConfig routing = new CanalMQConfig();
        routing.setTopic(format.topic());
        routing.setPartitionsNum(4);
        routing.setPartitionHash("shop\\.orders:id");
        return new CanalInstanceWithManager(canal, "shop\\.orders") {
            @Override
            public CanalMQConfig getMqConfig() {
                return routing;
            }
        };
    }
}
