//! What a pod shows only indirectly. The doctor and the operator must read it alike.

use k8s_openapi::api::core::v1::{Pod, PodSpec};
use kube::api::ObjectMeta;

/// Whether its author named pull Secrets, which keeps the ServiceAccount's out.
pub fn names_own_secrets(pod: &Pod) -> bool {
    let names_any = pod.spec.iter().flat_map(|spec| &spec.image_pull_secrets).any(|names| !names.is_empty());
    names_any && !admission_added_secrets(&pod.metadata)
}

/// Field ownership is recorded before admission, so pull Secrets that admission added belong to no manager.
pub fn admission_added_secrets(pod: &ObjectMeta) -> bool {
    let specs =
        || pod.managed_fields.iter().flatten().filter_map(|it| it.fields_v1.as_ref()?.0.get("f:spec"));
    specs().next().is_some() && specs().all(|spec| spec.get("f:imagePullSecrets").is_none())
}

/// Whether it is on a node that has made no sandbox for it yet. Only its Events say why.
pub fn awaits_sandbox(pod: &Pod) -> bool {
    let Some(status) = pod.status.as_ref().filter(|it| it.phase.as_deref() == Some("Pending")) else {
        return false;
    };
    let has_sandbox = status
        .conditions
        .iter()
        .flatten()
        .any(|it| it.type_ == "PodReadyToStartContainers" && it.status == "True");
    let mut containers = status.init_container_statuses.iter().chain(&status.container_statuses).flatten();
    let is_untouched = containers.all(|container| {
        let reason = container.state.as_ref().and_then(|state| state.waiting.as_ref()?.reason.as_deref());
        matches!(reason, Some("ContainerCreating" | "PodInitializing"))
    });
    !has_sandbox && is_untouched && pod.spec.as_ref().is_some_and(|spec| spec.node_name.is_some())
}

/// The image that a waiting container's `message` is about. An image volume's failure is reported on the
/// container that mounts it.
pub fn failed_image<'a>(volumes: impl Iterator<Item = &'a str>, own: &'a str, message: &str) -> &'a str {
    let images = volumes.chain([own]);
    images.filter(|image| message.contains(image)).max_by_key(|image| image.len()).unwrap_or(own)
}

/// The name and the image of each image volume.
pub fn volume_images(spec: &PodSpec) -> impl Iterator<Item = (&str, &str)> {
    let volumes = spec.volumes.iter().flatten();
    volumes.filter_map(|volume| Some((volume.name.as_str(), volume.image.as_ref()?.reference.as_deref()?)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_image_is_not_blamed_for_one_whose_name_it_begins() {
        assert_eq!(
            failed_image(["app:1"].into_iter(), "app:12", r#"Back-off pulling image "app:12""#),
            "app:12"
        );
        assert_eq!(
            failed_image(["app:1"].into_iter(), "app:12", r#"Back-off pulling image "app:1""#),
            "app:1"
        );
        assert_eq!(failed_image(["app:1"].into_iter(), "app:12", "no such host"), "app:12");
    }
}
