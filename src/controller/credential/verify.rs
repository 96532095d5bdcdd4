//! Asking the registries about a whole credential.

use futures::future::join_all;

use crate::{
    api::{Failure, Reason},
    net::Client,
    registry::{Image, Login, ProbeTarget, Prober, RegistryKey, Start, Verdict},
    rotation::{CheckResults, state::Credential},
};

/// Logs in, and then tries those of `images` that the credential is for.
pub async fn check(
    prober: &Prober,
    client: &Client,
    credential: &Credential,
    images: &[Image],
    start: Start,
) -> CheckResults {
    // Only a minted token has endpoints, and that is one log-in.
    let endpoints = credential.logins.values().take(1).flat_map(|login| {
        credential.endpoints.iter().map(move |endpoint| prober.check_endpoint(client, endpoint, login))
    });
    let (logins, endpoints) = (targets(credential), join_all(endpoints));
    let (mut targets, endpoints) = tokio::join!(prober.check_all(client, &logins, images, start), endpoints);
    let worst = |targets: &[(ProbeTarget, Verdict)], others: Vec<Verdict>| {
        Verdict::worst(targets.iter().map(|(_, verdict)| verdict.clone()).chain(others))
            .unwrap_or(Verdict::Accepted)
    };
    let login = worst(&targets, endpoints);
    // One host's refusal leaves the images of the others worth trying.
    let is_let_in = |image: &&Image| {
        let verdicts =
            || targets.iter().filter(|(target, _)| target.host() == image.host()).map(|(_, it)| it);
        login.is_let_in() || (verdicts().next().is_some() && verdicts().all(Verdict::is_let_in))
    };
    let images: Vec<&Image> = images.iter().filter(is_let_in).collect();
    if images.is_empty() {
        return CheckResults { login, images: None, targets };
    }
    // The kubelet tries the longest key first.
    let pull = |image: &Image| {
        let (_, login) = credential.logins.iter().rfind(|(key, _)| key.matches(image))?;
        Some((ProbeTarget::Image(image.clone()), login))
    };
    let pulls: Vec<_> = images.into_iter().filter_map(pull).collect();
    let pulls = prober.check_all(client, &pulls, &[], Start::AtRegistry).await;
    let images = Some(worst(&pulls, Vec::new()));
    targets.extend(pulls);
    CheckResults { login, images, targets }
}

/// For the first of `images` that none of the resource's `registries` matches.
pub fn unmatched_image(images: &[String], registries: &[String]) -> Option<Failure> {
    let mut images = images.iter().filter_map(|image| Image::parse(image.trim()).ok()).peekable();
    images.peek()?;
    let keys: Vec<RegistryKey> =
        registries.iter().filter_map(|key| RegistryKey::as_typed(key).ok()).collect();
    let image = images.find(|image| !keys.iter().any(|key| key.matches(image)))?;
    let message = format!(
        "No registry of this resource matches {image}, so no node would use the credential for it. Compare its \
         host, port and path with status.registries."
    );
    Some(Failure::new(Reason::PullDenied, message))
}

/// One for each known repository, and one log-in for each other host and password.
fn targets(credential: &Credential) -> Vec<(ProbeTarget, &Login)> {
    let mut targets: Vec<(ProbeTarget, &Login)> = Vec::new();
    let mut hosts = Vec::new();
    for (key, login) in credential.logins.iter().filter(|(key, _)| key.is_lower_case()) {
        let is_new_host = !hosts.contains(&(key.host(), login));
        hosts.push((key.host(), login));
        match credential.repositories.iter().find(|repository| key.covers(repository)) {
            Some(repository) => targets.push((ProbeTarget::Repository(repository.clone()), login)),
            None if credential.endpoints.iter().any(|it| it.has_key(key)) => {}
            None if is_new_host => targets.push((ProbeTarget::Registry(key.clone()), login)),
            None => {}
        }
    }
    targets.dedup();
    targets
}
