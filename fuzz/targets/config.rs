//! gpupower.toml, which must read the same with a byte-order mark and CRLF, and DPS's credentials.

#![no_main]

use std::path::Path;

use gpupower_fuzz::sound;
use host::config::Config;

libfuzzer_sys::fuzz_target!(|text: &str| {
    let read = |text: &str| {
        let config = sound(Config::parse(text, Path::new("/site/gpupower.toml")));
        config.map(|config| format!("{config:?}"))
    };
    dps::Credentials::parse(text).ok();
    let plain = read(text);
    // A string of several lines keeps its line ends.
    if !["\r", "\u{feff}", "\"\"\"", "'''"]
        .iter()
        .any(|mark| text.contains(mark))
    {
        assert_eq!(
            plain,
            read(&format!("\u{feff}{}", text.replace('\n', "\r\n")))
        );
    }
});
