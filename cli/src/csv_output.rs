//! CSV that a spreadsheet opens safely.

use crate::display::printable;
use crate::outcome::Failure;

/// A spreadsheet takes a cell that starts with an apostrophe for text.
pub fn spreadsheet_text(name: &str) -> String {
    let name = printable(name);
    let mut text = String::new();
    // Where the list separator is a semicolon, a cell starts after each.
    for cell in name.split_inclusive(';') {
        let start = cell.trim_start_matches(|c: char| c.is_whitespace() || c == '"');
        if start.starts_with(['=', '+', '-', '@', '＝', '＋', '－', '＠']) {
            text.push('\'');
        }
        text += cell;
    }
    text
}

/// A missing figure is an empty cell.
pub fn number(value: Option<f64>) -> String {
    // A short job's kWh need more digits than a month's.
    let decimals = if value.is_some_and(|value| value != 0.0 && value < 0.001) {
        9
    } else {
        6
    };
    value
        .map(|value| format!("{value:.decimals$}"))
        .unwrap_or_default()
}

pub fn refuse_both_formats(csv: bool, json: bool) -> Result<(), Failure> {
    if csv && json {
        return Err(Failure::bad_input("choose one of --csv and --json"));
    }
    Ok(())
}

/// The notices go to standard error, so that the output is only data.
pub fn csv(
    header: &[&str],
    rows: impl IntoIterator<Item = Vec<String>>,
    notices: &[String],
) -> Result<String, Failure> {
    for notice in notices {
        eprintln!("gpupower: {}", printable(notice));
    }
    let mut writer = csv::Writer::from_writer(Vec::new());
    writer.write_record(header).map_err(Failure::bad_input)?;
    for row in rows {
        writer.write_record(row).map_err(Failure::bad_input)?;
    }
    let bytes = writer.into_inner().map_err(Failure::bad_input)?;
    String::from_utf8(bytes).map_err(Failure::bad_input)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_name_becomes_a_formula() {
        for (name, expected) in [
            ("=1+1", "'=1+1"),
            ("+1", "'+1"),
            ("-1", "'-1"),
            (" @sum(a1)", "' @sum(a1)"),
            ("\t=1", "\\t=1"),
            ("a\r\n=1", "a\\r\\n=1"),
            ("a;=1", "a;'=1"),
            ("ml-team", "ml-team"),
        ] {
            assert_eq!(spreadsheet_text(name), expected);
        }
    }
}
