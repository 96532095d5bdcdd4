use proptest::prelude::*;
use serde_json::Value;

use super::*;

const FORMATS: [&[u8]; 2] = [include_bytes!("format-1.json"), include_bytes!("format-2.json")];

fn json(bytes: &[u8]) -> Value {
    serde_json::from_slice(bytes).unwrap()
}

#[test]
fn every_format_opens_whole() {
    for (bytes, ids) in FORMATS.into_iter().zip([&["12", "11", "10"][..], &["10"]]) {
        let state = RotationState::parse(bytes, "here").unwrap();
        assert_eq!(state.handles().map(|handle| handle.id.to_string()).collect::<Vec<_>>(), ids);
        assert!(state.credentials().all(|credential| credential.is_minted() && credential.life().is_some()));
        assert!(!format!("{state:?}").contains("password-"));
    }
}

#[test]
fn a_state_is_written_in_the_latest_format_with_nothing_lost() {
    let [first, second] = FORMATS.map(|bytes| RotationState::parse(bytes, "here").unwrap());
    assert_eq!(json(&second.to_bytes()), json(FORMATS[1]));
    assert_eq!(json(&first.to_bytes())["version"], 2);
    assert_eq!(RotationState::parse(&first.to_bytes(), "here"), Ok(first));
}

#[test]
fn another_clusters_tokens_are_dropped() {
    for bytes in FORMATS {
        let state = RotationState::parse(bytes, "elsewhere").unwrap();
        assert!(state.all_locations().next().is_none() && state.credentials().next().is_none());
        assert_eq!(RotationState::clusters_in(bytes), ["here".to_owned()].into());
    }
}

#[test]
fn a_later_format_is_told_from_a_corrupt_one() {
    assert_eq!(RotationState::parse(br#"{"version": 3, "current": []}"#, "here"), Err(BadState::TooNew(3)));
    assert_eq!(RotationState::parse(br#"{"version": 1, "current": 5}"#, "here"), Err(BadState::Corrupt));
    assert_eq!(RotationState::parse(b"{}", "here"), Err(BadState::Corrupt));
}

#[test]
fn the_secrets_name_keeps_its_spelling() {
    let [name, _] = state_names(&SourceId::new(&ResourceKey::new("shop", "gitlab"), None));
    assert_eq!(name, "regcred-state-bbe9a49018dd132569683e8cad8a0274");
}

proptest! {
    #![proptest_config(crate::seeded())]

    #[test]
    fn a_damaged_state_is_refused_or_reads_back(format in 0..2usize, at: prop::sample::Index, byte: u8) {
        let mut damaged = FORMATS[format].to_vec();
        *at.get_mut(&mut damaged) = byte;
        if let Ok(state) = RotationState::parse(&damaged, "here") {
            prop_assert_eq!(RotationState::parse(&state.to_bytes(), "here"), Ok(state));
        }
    }
}
