//! Man pages, completions and the reference, from the commands themselves.

use std::fmt::Write;
use std::path::PathBuf;

use clap::{Arg, Command};
use clap_complete::Shell;
use serde_json::json;

use crate::outcome::{Failure, Outcome};

const PREFACE: &str = "\
# Command reference

`make reference` writes this page from the commands themselves. `gpupower COMMAND --help` and `man gpupower-COMMAND`
say the same. [Configuration](config.md#output-for-scripts) has the exit statuses and the JSON.

Every command takes these:
";

#[derive(clap::Args)]
pub struct ManualArgs {
    #[command(subcommand)]
    part: ManualCommand,
}

#[derive(clap::Subcommand)]
enum ManualCommand {
    /// Write a man page for each command into a folder
    Pages { folder: PathBuf },
    /// Print a shell's completions
    Completions { shell: Shell },
    /// Print docs/cli.md
    Reference,
}

pub fn run(commands: Command, args: ManualArgs) -> Result<Outcome, Failure> {
    let mut commands = commands.disable_help_subcommand(true);
    let text = match args.part {
        ManualCommand::Pages { folder } => {
            host::links::refuse_foreign_folder(&folder)
                .and_then(|()| std::fs::create_dir_all(&folder))
                .and_then(|()| clap_mangen::generate_to(commands, &folder))
                .map_err(|error| {
                    Failure::Refused(format!("cannot write into {}: {error}", folder.display()))
                })?;
            String::new()
        }
        ManualCommand::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut commands, "gpupower", &mut script);
            String::from_utf8_lossy(&script).into_owned()
        }
        ManualCommand::Reference => {
            commands.build();
            let mut page = PREFACE.to_owned() + &options(&commands, Arg::is_global_set);
            describe_subcommands(&commands, &mut page);
            page
        }
    };
    Ok(Outcome::new(&json!({"text": text}), text))
}

fn describe_subcommands(parent: &Command, page: &mut String) {
    for command in parent.get_subcommands().filter(|it| !it.is_hide_set()) {
        let name = command.get_bin_name().unwrap_or_default();
        let level = "#".repeat(name.split(' ').count());
        let about = command.get_long_about().or(command.get_about());
        let about = about.map(ToString::to_string).unwrap_or_default();
        let _ = write!(page, "\n{level} {name}\n\n{}.", about.trim_end_matches('.'));
        for alias in command.get_visible_aliases() {
            let _ = write!(page, " `{alias}` is short for it.");
        }
        page.push('\n');
        page.push_str(&options(command, |arg| !arg.is_global_set()));
        describe_subcommands(command, page);
    }
}

/// A table of the chosen arguments, or nothing if there are none.
fn options(command: &Command, is_chosen: impl Fn(&Arg) -> bool) -> String {
    let mut rows = String::new();
    for arg in command.get_arguments() {
        if is_chosen(arg) && !arg.is_hide_set() && arg.get_id() != "help" {
            let name = match (arg.get_short(), arg.get_long()) {
                (Some(short), Some(_)) => format!("-{short}, {arg}"),
                _ => arg.to_string(),
            };
            let [name, meaning] = [name, meaning(arg)].map(|cell| cell.replace('|', "\\|"));
            rows += &format!("| `{name}` | {meaning} |\n");
        }
    }
    if rows.is_empty() {
        return rows;
    }
    format!("\n| Argument | Meaning |\n|---|---|\n{rows}")
}

fn meaning(arg: &Arg) -> String {
    let mut sentences = Vec::from_iter(arg.get_help().map(ToString::to_string));
    if arg.get_action().takes_values() {
        let values = arg.get_possible_values();
        let values = values.iter().filter(|value| !value.is_hide_set());
        let values = Vec::from_iter(values.map(|value| format!("`{}`", value.get_name())));
        if !values.is_empty() {
            sentences.push(format!("One of {}", values.join(", ")));
        }
        let defaults = arg.get_default_values().iter();
        sentences.extend(defaults.map(|value| format!("Default: `{}`", value.display())));
    }
    if arg.is_required_set() && !arg.is_positional() {
        sentences.push("Required".to_owned());
    }
    sentences.join(". ").replace('\n', " ")
}
