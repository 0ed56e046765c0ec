//! The service `apogee.v1.Users`.

use apogee_proto::v1::{self, users_server::Users};
use tonic::Request;

use super::{Reply, Service, caller, reply};

#[tonic::async_trait]
impl Users for Service {
    async fn create_user(&self, request: Request<v1::PutUserRequest>) -> Reply<v1::User> {
        reply(caller(&request).create_user(request.into_inner()).await)
    }

    async fn update_user(&self, request: Request<v1::PutUserRequest>) -> Reply<v1::User> {
        reply(caller(&request).update_user(request.into_inner()).await)
    }

    async fn get_user(&self, request: Request<v1::UserRequest>) -> Reply<v1::User> {
        reply(caller(&request).user(&request.get_ref().name))
    }

    async fn list_users(
        &self,
        request: Request<v1::ListUsersRequest>,
    ) -> Reply<v1::ListUsersResponse> {
        reply(caller(&request).users().map(|users| v1::ListUsersResponse { users }))
    }

    async fn delete_user(
        &self,
        request: Request<v1::UserRequest>,
    ) -> Reply<v1::DeleteUserResponse> {
        reply(
            caller(&request)
                .delete_user(&request.get_ref().name)
                .await
                .map(|()| v1::DeleteUserResponse {}),
        )
    }
}
