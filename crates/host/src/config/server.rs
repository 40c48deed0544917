//! The `[server]` section: how gpupowerd listens, and how it is reached.

use std::path::PathBuf;

use libpower::span::Span;
use serde::Deserialize;
use serde::de::Error;

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields, default)]
pub struct ServerConfig {
    /// The server, or each server of a pair with a standby. Without any, each node works alone.
    #[serde(deserialize_with = "http_urls")]
    pub url: Vec<String>,
    pub listen: String,
    pub topology: Option<PathBuf>,
    /// A MariaDB database, which a standby can share. Without it, the database is SQLite's, in `state_dir`.
    #[serde(deserialize_with = "database_url")]
    pub database: Option<String>,
    pub database_password_file: Option<PathBuf>,
    /// The account that gpupowerd runs as, if that is neither root nor SlurmUser.
    pub user: Option<String>,
    /// Who may change things, besides root and SlurmUser.
    pub admins: Vec<String>,
    /// How long a node may take to lower a GPU before that GPU counts as fixed load.
    pub lower_deadline: Span,
    pub(super) silent_after: Option<Span>,
    pub reconcile_interval: Span,
    /// With both, gpupowerd speaks TLS.
    pub tls_certificate: Option<PathBuf>,
    pub tls_key: Option<PathBuf>,
    /// Whom clients trust to vouch for an https `url`. Absent means the system's authorities.
    pub tls_ca: Option<PathBuf>,
    /// The bearer tokens that gpupowerd accepts.
    pub tokens: Vec<Token>,
    /// A client sends this token instead of a MUNGE credential.
    pub token_file: Option<PathBuf>,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Token {
    pub file: PathBuf,
    /// Whom the bearer acts as. With nobody, the token reads `/metrics` alone.
    pub user: Option<String>,
}

impl ServerConfig {
    pub(super) fn paths(&mut self) -> impl Iterator<Item = &mut PathBuf> {
        let optional = [
            &mut self.topology,
            &mut self.database_password_file,
            &mut self.tls_certificate,
            &mut self.tls_key,
            &mut self.tls_ca,
            &mut self.token_file,
        ];
        let of_tokens = self.tokens.iter_mut().map(|token| &mut token.file);
        optional.into_iter().flatten().chain(of_tokens)
    }
}

impl Default for ServerConfig {
    fn default() -> Self {
        ServerConfig {
            url: Vec::new(),
            listen: "127.0.0.1:6840".to_owned(),
            topology: None,
            database: None,
            database_password_file: None,
            user: None,
            admins: Vec::new(),
            lower_deadline: Span::seconds(5),
            silent_after: None,
            reconcile_interval: Span::seconds(15),
            tls_certificate: None,
            tls_key: None,
            tls_ca: None,
            tokens: Vec::new(),
            token_file: None,
        }
    }
}

/// No message repeats the address, since it may hold a password.
fn database_url<'de, D: serde::Deserializer<'de>>(text: D) -> Result<Option<String>, D::Error> {
    let url = String::deserialize(text)?;
    let rest = url.strip_prefix("mysql://").unwrap_or_default();
    let (user, place) = rest.rsplit_once('@').unwrap_or_default();
    if user.contains(':') || place.contains("password=") {
        return Err(D::Error::custom(
            "server.database holds a password, which every user could read here; put it in a file \
             with mode 600, and name that as server.database_password_file",
        ));
    }
    if place
        .split_once('/')
        .is_none_or(|(host, name)| host.is_empty() || name.is_empty())
    {
        return Err(D::Error::custom(
            "write server.database as \"mysql://USER@HOST/DATABASE\", or leave it out for SQLite",
        ));
    }
    Ok(Some(url))
}

fn http_urls<'de, D: serde::Deserializer<'de>>(deserializer: D) -> Result<Vec<String>, D::Error> {
    #[derive(Deserialize)]
    #[serde(
        untagged,
        expecting = "server.url must be one address in quotes, or a list of them"
    )]
    enum Urls {
        One(String),
        List(Vec<String>),
    }
    let urls = match Urls::deserialize(deserializer)? {
        Urls::One(url) => vec![url],
        Urls::List(urls) => urls,
    };
    if urls.is_empty() {
        return Err(D::Error::custom(
            "server.url is an empty list; name a server, or remove the key so that each node works alone",
        ));
    }
    let checked = urls.iter().map(|url| http_url(url));
    checked.collect::<Result<_, _>>().map_err(D::Error::custom)
}

fn http_url(url: &str) -> Result<String, String> {
    match url.split_once("://") {
        Some(("http" | "https", address)) if address.contains(',') || address.contains("://") => {
            Err(format!(
                "{url:?} is more than one address; write a list as [\"http://ctl1:6840\", \"http://ctl2:6840\"]"
            ))
        }
        Some(("http" | "https", address)) if !address.is_empty() => {
            Ok(url.trim_end_matches('/').to_owned())
        }
        _ => Err(format!(
            "{url:?} is not a server's address; write it as \"http://HOST:6840\""
        )),
    }
}
