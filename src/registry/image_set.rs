//! The images of one pod, indexed so that a key is not compared with each of them.

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::Bound::{Included, Unbounded},
};

use super::{Image, RegistryKey, keyring};

/// A wildcard key is compared with at most this many hosts that share its ending, and beyond that counts as a match.
/// That bounds the work, and a pull Secret too many does no harm.
const HOSTS_COMPARED: usize = 64;

/// Keyed by the host spelt backwards, which puts the hosts with the same ending next to each other.
#[derive(Default)]
pub struct ImageSet(BTreeMap<Vec<u8>, HostImages>);

#[derive(Default)]
struct HostImages {
    name: String,
    repositories: BTreeSet<String>,
}

fn backwards(text: &str) -> Vec<u8> {
    text.bytes().rev().collect()
}

impl ImageSet {
    /// Skips references that are not valid.
    pub fn parse<'a>(references: impl IntoIterator<Item = &'a str>) -> Self {
        let mut set = Self::default();
        references.into_iter().flat_map(Image::parse).for_each(|image| set.insert(&image));
        set
    }

    pub fn insert(&mut self, image: &Image) {
        let host = self.0.entry(backwards(image.host())).or_default();
        image.host().clone_into(&mut host.name);
        host.repositories.insert(image.repository().to_owned());
    }

    /// Whether the kubelet would use the key's credential for one of the images.
    pub fn any_matches(&self, key: &RegistryKey) -> bool {
        let has_path = |host: &HostImages| {
            let mut from_path = host.repositories.range::<str, _>((Included(key.path()), Unbounded));
            from_path.next().is_some_and(|repository| repository.starts_with(key.path()))
        };
        let Some((_, ending)) = key.host().rsplit_once('*') else {
            return self.0.get(&backwards(key.host())).is_some_and(has_path);
        };
        let ending = backwards(ending);
        let hosts = self.0.range::<Vec<u8>, _>(&ending..).take_while(|(host, _)| host.starts_with(&ending));
        hosts.enumerate().any(|(compared, (_, host))| {
            compared == HOSTS_COMPARED || has_path(host) && keyring::host_matches(key.host(), &host.name)
        })
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn agrees_with_comparing_every_image(
            key in r"([ab*]{1,2}\.){1,2}[a*](:1)?(/[ab]{1,2})?",
            images in prop::collection::vec(r"([ab]{1,2}\.){1,2}a(:1)?/[ab]{1,2}", 0..20),
        ) {
            let key = RegistryKey::parse(&key).unwrap();
            let expected = images.iter().any(|image| key.matches(&Image::parse(image).unwrap()));
            prop_assert_eq!(ImageSet::parse(images.iter().map(String::as_str)).any_matches(&key), expected);
        }
    }

    #[test]
    fn thousands_of_images_against_thousands_of_keys() {
        let images: Vec<String> = (0..30_000).map(|number| format!("eu.host{number}.test/app")).collect();
        let images = ImageSet::parse(images.iter().map(String::as_str));
        let matches = |key: String| images.any_matches(&RegistryKey::parse(&key).unwrap());
        assert_eq!((29_990..60_000).filter(|number| matches(format!("*.host{number}.test"))).count(), 10);
        assert!(matches("us.*.test".to_owned()), "too many to compare");
    }
}
