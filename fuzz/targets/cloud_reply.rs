#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| regcred::fuzz::cloud_reply(input));
