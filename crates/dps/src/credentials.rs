//! The file with the DPS account's name and password.

use std::path::{Path, PathBuf};

use host::input::line_at;
use host::secret::{self, SecretError};
use serde::Deserialize;

/// It has no `Debug`, so that it cannot reach a log.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Credentials {
    pub username: String,
    pub password: String,
}

#[derive(Debug, thiserror::Error)]
pub enum CredentialsError {
    #[error("dps.credentials: {0}")]
    File(#[from] SecretError),
    #[error("{}, line {line}: the file must have two lines, username = \"NAME\" and password = \"SECRET\"", path.display())]
    Invalid { path: PathBuf, line: usize },
}

impl Credentials {
    /// The error is a line's number alone, since the parser's own words may quote the password.
    pub fn parse(text: &str) -> Result<Credentials, usize> {
        toml::from_str(text)
            .map_err(|error| line_at(text.as_bytes(), error.span().map_or(0, |span| span.start)))
    }

    pub fn read(path: &Path) -> Result<Credentials, CredentialsError> {
        Credentials::parse(&secret::read(path)?).map_err(|line| CredentialsError::Invalid {
            path: path.to_owned(),
            line,
        })
    }
}

#[cfg(test)]
mod tests {
    use std::fs::{self, Permissions};
    use std::os::unix::fs::PermissionsExt;

    use super::*;

    fn read(text: &str, mode: u32) -> Result<String, String> {
        let file = tempfile::NamedTempFile::new().unwrap();
        fs::write(&file, text).unwrap();
        fs::set_permissions(&file, Permissions::from_mode(mode)).unwrap();
        let credentials = Credentials::read(file.path()).map_err(|error| error.to_string())?;
        Ok(credentials.password)
    }

    #[test]
    fn only_a_private_file_is_read() {
        let text = "\u{feff}username = 'slurm'\r\npassword = 'hunter2'\r\n";
        assert_eq!(read(text, 0o400).as_deref(), Ok("hunter2"));
        for mode in [0o640, 0o604, 0o620] {
            assert!(read(text, mode).unwrap_err().contains("chmod 600"));
        }
    }

    #[test]
    fn an_error_names_the_line_and_quotes_nothing() {
        for line in [
            "password = hunter2",
            "hunter2 = 'x'",
            "password = ['hunter2']",
        ] {
            let message = read(&format!("username = 'slurm'\n{line}"), 0o600).unwrap_err();
            assert!(message.contains("line 2") && !message.contains("hunter2"));
        }
    }
}
