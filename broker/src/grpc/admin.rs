//! The service `apogee.v1.Admin`.

use apogee_proto::v1::{self, admin_server::Admin};
use tonic::Request;

use super::{Reply, Service, caller, reply};

#[tonic::async_trait]
impl Admin for Service {
    async fn get_status(&self, request: Request<v1::GetStatusRequest>) -> Reply<v1::BrokerStatus> {
        reply(caller(&request).monitor().map(|node| node.status()))
    }

    async fn get_trend(&self, request: Request<v1::GetTrendRequest>) -> Reply<v1::Trend> {
        reply(caller(&request).trend(request.get_ref()))
    }

    type BackupStream = super::streams::Outgoing<v1::BackupResponse>;

    async fn backup(
        &self,
        request: Request<tonic::Streaming<v1::BackupRequest>>,
    ) -> Reply<Self::BackupStream> {
        let caller = caller(&request);
        caller.admin()?;
        reply(Ok(super::backup::serve(caller, request.into_inner())))
    }

    async fn create_topic(&self, request: Request<v1::PutTopicRequest>) -> Reply<v1::Topic> {
        let caller = caller(&request);
        let v1::PutTopicRequest { name, settings } = request.into_inner();
        reply(caller.create_topic(&name, settings.unwrap_or_default()).await)
    }

    async fn update_topic(&self, request: Request<v1::PutTopicRequest>) -> Reply<v1::Topic> {
        let caller = caller(&request);
        let v1::PutTopicRequest { name, settings } = request.into_inner();
        reply(caller.update_topic(&name, settings.unwrap_or_default()).await)
    }

    async fn get_topic(&self, request: Request<v1::TopicRequest>) -> Reply<v1::Topic> {
        let caller = caller(&request);
        reply(caller.topic(&request.get_ref().name).await)
    }

    async fn list_topics(
        &self,
        request: Request<v1::ListTopicsRequest>,
    ) -> Reply<v1::ListTopicsResponse> {
        let caller = caller(&request);
        reply(caller.topics().await.map(|topics| v1::ListTopicsResponse { topics }))
    }

    async fn purge_topic(&self, request: Request<v1::TopicRequest>) -> Reply<v1::PurgeResponse> {
        let caller = caller(&request);
        reply(
            caller
                .purge_topic(&request.get_ref().name)
                .await
                .map(|messages| v1::PurgeResponse { messages }),
        )
    }

    async fn delete_topic(&self, request: Request<v1::TopicRequest>) -> Reply<v1::DeleteResponse> {
        let caller = caller(&request);
        reply(caller.delete_topic(&request.get_ref().name).await.map(|()| v1::DeleteResponse {}))
    }

    async fn create_group(&self, request: Request<v1::PutGroupRequest>) -> Reply<v1::Group> {
        let caller = caller(&request);
        let v1::PutGroupRequest { name, settings } = request.into_inner();
        reply(caller.create_group(&name, settings.unwrap_or_default()).await)
    }

    async fn update_group(&self, request: Request<v1::PutGroupRequest>) -> Reply<v1::Group> {
        let caller = caller(&request);
        let v1::PutGroupRequest { name, settings } = request.into_inner();
        reply(caller.update_group(&name, settings.unwrap_or_default()).await)
    }

    async fn get_group(&self, request: Request<v1::GroupRequest>) -> Reply<v1::Group> {
        let caller = caller(&request);
        reply(caller.group(&request.get_ref().name).await)
    }

    async fn list_groups(
        &self,
        request: Request<v1::ListGroupsRequest>,
    ) -> Reply<v1::ListGroupsResponse> {
        let caller = caller(&request);
        reply(caller.groups().await.map(|groups| v1::ListGroupsResponse { groups }))
    }

    async fn list_unacked(
        &self,
        request: Request<v1::ListUnackedRequest>,
    ) -> Reply<v1::ListUnackedResponse> {
        reply(caller(&request).list_unacked(request.get_ref()).await)
    }

    async fn seek(&self, request: Request<v1::SeekRequest>) -> Reply<v1::Group> {
        let caller = caller(&request);
        reply(caller.seek(request.get_ref()).await)
    }

    async fn delete_group(
        &self,
        request: Request<v1::DeleteGroupRequest>,
    ) -> Reply<v1::DeleteResponse> {
        let caller = caller(&request);
        reply(caller.delete_group(request.get_ref()).await.map(|()| v1::DeleteResponse {}))
    }

    async fn find_messages(
        &self,
        request: Request<v1::FindMessagesRequest>,
    ) -> Reply<v1::FindMessagesResponse> {
        let caller = caller(&request);
        reply(
            caller
                .find_messages(request.into_inner())
                .await
                .map(|messages| v1::FindMessagesResponse { messages }),
        )
    }

    async fn list_timers(
        &self,
        request: Request<v1::ListTimersRequest>,
    ) -> Reply<v1::ListTimersResponse> {
        let caller = caller(&request);
        reply(caller.list_timers(request.into_inner()).await)
    }

    async fn cancel_timer(
        &self,
        request: Request<v1::CancelTimerRequest>,
    ) -> Reply<v1::CancelTimerResponse> {
        let caller = caller(&request);
        reply(caller.cancel_timer(request.into_inner()).await.map(|()| v1::CancelTimerResponse {}))
    }

    async fn list_transactions(
        &self,
        request: Request<v1::ListTransactionsRequest>,
    ) -> Reply<v1::ListTransactionsResponse> {
        let caller = caller(&request);
        reply(caller.list_transactions(request.into_inner()).await)
    }

    async fn recheck(&self, request: Request<v1::RecheckRequest>) -> Reply<v1::RecheckResponse> {
        let caller = caller(&request);
        reply(caller.recheck(request.get_ref().transaction).await.map(|()| v1::RecheckResponse {}))
    }

    async fn list_dead_letters(
        &self,
        request: Request<v1::ListDeadLettersRequest>,
    ) -> Reply<v1::ListDeadLettersResponse> {
        let caller = caller(&request);
        reply(caller.list_dead_letters(request.into_inner()).await)
    }

    async fn redrive(
        &self,
        request: Request<v1::DeadLettersRequest>,
    ) -> Reply<v1::RedriveResponse> {
        let caller = caller(&request);
        reply(caller.redrive(request.into_inner()).await)
    }

    async fn purge_dead_letters(
        &self,
        request: Request<v1::DeadLettersRequest>,
    ) -> Reply<v1::PurgeResponse> {
        let caller = caller(&request);
        reply(
            caller
                .purge_dead_letters(request.into_inner())
                .await
                .map(|messages| v1::PurgeResponse { messages }),
        )
    }
}
