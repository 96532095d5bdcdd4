//! Small parts that every layer uses.

pub mod backoff;
pub mod data;
pub mod glob;
pub mod hash;
pub mod jwt;
pub mod limiter;
pub mod pruned_map;
pub mod recent_writes;
pub mod string_list;
pub mod succession;
pub mod text;
pub mod token;
pub mod weak_map;
