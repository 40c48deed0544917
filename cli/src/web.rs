//! `gpupower web`.

use api::calls::web::MakeLink;
use libpower::text::{count, quote};
use serde_json::json;

use crate::display::printable;
use crate::outcome::{Failure, Outcome};
use crate::source::Source;

#[derive(clap::Args)]
pub struct WebArgs {
    /// The server's address as your browser reaches it, through a tunnel or a proxy [default: server.url]
    #[arg(long, value_name = "URL", value_parser = browser_url)]
    url: Option<String>,
}

fn browser_url(text: &str) -> Result<String, String> {
    if let Some((scheme, rest)) = text.trim().split_once("://")
        && ["http", "https"].contains(&&*scheme.to_lowercase())
        && !rest.is_empty()
        && !rest.starts_with('/')
        && !rest.contains(|c: char| c.is_whitespace() || c.is_control() || "#?".contains(c))
    {
        return Ok(text.trim().to_owned());
    }
    Err(format!(
        "{} is not a server's address; write one such as http://localhost:6840",
        quote(text)
    ))
}

pub fn run(source: &Source, args: WebArgs) -> Result<Outcome, Failure> {
    let link = source.call(&MakeLink {})?;
    let base = args.url.or_else(|| source.server_url());
    let url = base.unwrap_or_default().trim_end_matches('/').to_owned() + &link.path;
    // Standard output has the link alone, for `xdg-open "$(gpupower web)"`.
    eprintln!(
        "This link logs one browser in as {}. Open it within {}, and give it to nobody else.",
        printable(&link.user),
        count(link.valid_s as usize / 60, "minute")
    );
    let answer = json!({"url": url, "user": link.user, "valid_s": link.valid_s});
    Ok(Outcome::new(&answer, url))
}
