//! The tower layers on the clients of the API server: a deadline, the leader's fence, and a fair limit.

use std::{sync::Arc, time::Duration};

use http::{Method, Request, Response};
use http_body_util::BodyExt;
use kube::{
    Client,
    api::{DeleteParams, Preconditions},
    client::Body,
};
use tower::{BoxError, ServiceBuilder};

use super::{ApiError, Limiters, fence::Fence};

/// Longer than an admission webhook's default timeout, so that its refusal is what gets reported.
const DEADLINE: Duration = Duration::from_secs(12);

/// A client whose every request ends within [`DEADLINE`]. kube's own client has no time limit for a reply.
pub fn with_deadline(client: Client) -> Client {
    // The body is read inside the timeout, which would otherwise end with the reply's headers.
    let whole_reply = async |client: Client, request| {
        let (head, body) = client.send(request).await?.into_parts();
        let body = Body::from(body.collect().await?.to_bytes());
        Ok::<_, kube::Error>(Response::from_parts(head, body))
    };
    let namespace = client.default_namespace().to_owned();
    let service =
        ServiceBuilder::new().timeout(DEADLINE).service_fn(move |it| whole_reply(client.clone(), it));
    Client::new(service, namespace)
}

/// A client that refuses every write once the fence has closed. Reads go on.
pub(super) fn fenced(client: Client, fence: Arc<Fence>) -> Client {
    let check = move |request: Request<Body>| match fence.check() {
        Err(deposed) if request.method() != Method::GET => Err(ApiError::unanswered(&deposed.message)),
        _ => Ok(request),
    };
    let namespace = client.default_namespace().to_owned();
    let send = async |client: Client, request| client.send(request).await;
    Client::new(ServiceBuilder::new().filter(check).service_fn(move |it| send(client.clone(), it)), namespace)
}

/// A client whose requests wait for a slot of [`Limiters::status`], each as the namespace in its path. It is for
/// kube's helpers, such as `finalizer`, which send their requests themselves.
pub(super) fn limited(client: Client, limiters: Arc<Limiters>) -> Client {
    let send = async |client: Client, limiters: Arc<Limiters>, request: Request<Body>| {
        let mut path = request.uri().path().split('/').skip_while(|segment| *segment != "namespaces");
        let tenant: Arc<str> = path.nth(1).unwrap_or_default().into();
        let reply = limiters.status.run(&tenant, async { Ok::<_, ApiError>(client.send(request).await?) });
        reply.await.map_err(BoxError::from)
    };
    let namespace = client.default_namespace().to_owned();
    Client::new(tower::service_fn(move |it| send(client.clone(), limiters.clone(), it)), namespace)
}

/// For a delete that must fail with a conflict if the object has changed since it was read.
pub fn if_unchanged(resource_version: Option<String>) -> DeleteParams {
    DeleteParams::default().preconditions(Preconditions { resource_version, uid: None })
}
