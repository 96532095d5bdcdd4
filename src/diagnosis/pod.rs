//! What a pod shows only indirectly. The doctor and the operator must read it alike.

use k8s_openapi::api::core::v1::{Pod, PodSpec};
use kube::ResourceExt;

/// Whether its author named pull Secrets, which keeps the ServiceAccount's out. Field ownership is
/// recorded before admission, so names that admission added belong to no manager.
pub fn names_own_secrets(pod: &Pod) -> bool {
    let names_any = pod.spec.iter().flat_map(|spec| &spec.image_pull_secrets).any(|names| !names.is_empty());
    let specs = || pod.managed_fields().iter().filter_map(|entry| entry.fields_v1.as_ref()?.0.get("f:spec"));
    let were_added = specs().next().is_some() && specs().all(|spec| spec.get("f:imagePullSecrets").is_none());
    names_any && !were_added
}

/// The image that a waiting container's `message` is about. An image volume's failure is reported on the
/// container that mounts it.
pub fn failed_image<'a>(spec: &'a PodSpec, own: &'a str, message: &str) -> &'a str {
    let images = volume_images(spec).map(|(_, image)| image).chain([own]);
    images.filter(|image| message.contains(image)).max_by_key(|image| image.len()).unwrap_or(own)
}

/// The name and the image of each image volume.
pub fn volume_images(spec: &PodSpec) -> impl Iterator<Item = (&str, &str)> {
    let volumes = spec.volumes.iter().flatten();
    volumes.filter_map(|volume| Some((volume.name.as_str(), volume.image.as_ref()?.reference.as_deref()?)))
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;

    #[test]
    fn an_image_is_not_blamed_for_one_whose_name_it_begins() {
        let volumes = json!([{"name": "data", "image": {"reference": "app:1"}}]);
        let spec = from_value(json!({"containers": [], "volumes": volumes})).unwrap();
        assert_eq!(failed_image(&spec, "app:12", r#"Back-off pulling image "app:12""#), "app:12");
        assert_eq!(failed_image(&spec, "app:12", r#"Back-off pulling image "app:1""#), "app:1");
        assert_eq!(failed_image(&spec, "app:12", "no such host"), "app:12");
    }
}
