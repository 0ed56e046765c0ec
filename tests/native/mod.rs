//! The rules of delivery, through the gRPC API.

mod bad_input;
mod filters;
mod groups;
mod grpcurl;
mod leases;
mod limits;
mod order;
mod priorities;
mod pull;
mod retries;
mod search;
mod timers;
mod transactions;
