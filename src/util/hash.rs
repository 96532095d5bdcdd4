//! The two hashes: one for comparing in memory, and one for what is stored.

use std::{
    hash::{BuildHasher, Hash, RandomState},
    sync::LazyLock,
};

/// A hash for comparing without keeping. Its key is the process's own, so nobody can aim a collision.
pub fn digest(value: impl Hash) -> u64 {
    static KEY: LazyLock<RandomState> = LazyLock::new(RandomState::new);
    KEY.hash_one(value)
}

/// A hash that is the same in every process and release, for what is stored: 128 bits of SHA-256, in hex.
pub fn fingerprint(bytes: &[u8]) -> String {
    let hash = aws_lc_rs::digest::digest(&aws_lc_rs::digest::SHA256, bytes);
    hash.as_ref().iter().take(16).map(|byte| format!("{byte:02x}")).collect()
}
