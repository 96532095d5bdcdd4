//! Whether a pod still names a Secret.

use std::time::Duration;

use futures::{TryStreamExt, future::ready};
use k8s_openapi::api::core::v1::Pod;
use tokio::time::timeout;

use super::Writer;
use crate::{
    cluster::{ApiError, list},
    controller::delivery::on_demand::unfinished_pods,
    rules::pod::SlimPod,
};

/// What cannot be ruled out in this time counts as in use.
const LONGEST_SEARCH: Duration = Duration::from_secs(60);

impl Writer<'_> {
    pub(super) async fn is_in_use(&self, secret: &str) -> Result<bool, ApiError> {
        let pods =
            list::<Pod>(&self.context.leader.cluster.stream_client, Some(self.namespace), unfinished_pods());
        let names_it = |pod: SlimPod| pod.spec.pull_secrets().any(|name| name == secret);
        let search = pods.try_any(|pod| ready(pod.read().is_none_or(names_it)));
        timeout(LONGEST_SEARCH, search).await.unwrap_or(Ok(true))
    }
}
