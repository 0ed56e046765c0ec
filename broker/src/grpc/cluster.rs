//! The Cluster service.

use apogee_proto::v1::{self, cluster_server::Cluster};
use tonic::Request;

use super::{Reply, Service, caller, reply};

#[tonic::async_trait]
impl Cluster for Service {
    async fn get_cluster(
        &self,
        request: Request<v1::GetClusterRequest>,
    ) -> Reply<v1::ClusterStatus> {
        reply(caller(&request).cluster().await)
    }

    async fn add_node(&self, request: Request<v1::AddNodeRequest>) -> Reply<v1::ClusterStatus> {
        let caller = caller(&request);
        caller.replica()?.add_node(request.into_inner()).await?;
        reply(caller.cluster().await)
    }

    async fn remove_node(&self, request: Request<v1::NodeRequest>) -> Reply<v1::ClusterStatus> {
        let caller = caller(&request);
        caller.replica()?.remove_node(request.get_ref().node).await?;
        reply(caller.cluster().await)
    }

    async fn hand_over(&self, request: Request<v1::NodeRequest>) -> Reply<v1::ClusterStatus> {
        let caller = caller(&request);
        caller.replica()?.hand_over(request.get_ref().node).await?;
        reply(caller.cluster().await)
    }
}
