//! Text in aligned columns.

use crate::display::printable;

/// A longer cell pushes its own line's later cells aside rather than everyone's.
const WIDEST: usize = 60;

/// Columns whose cells are all numbers or watts are aligned to the right.
pub fn table<const N: usize>(
    header: [&str; N],
    rows: impl IntoIterator<Item = [String; N]>,
) -> String {
    table_of_lists(&header, rows.into_iter().map(Vec::from))
}

/// A [`table`] whose columns are known only at run time. Each row has one cell for each heading.
pub fn table_of_lists(header: &[&str], rows: impl IntoIterator<Item = Vec<String>>) -> String {
    let header = Vec::from_iter(header.iter().map(ToString::to_string));
    let rows = rows
        .into_iter()
        .map(|row| Vec::from_iter(row.iter().map(|cell| printable(cell))));
    let rows = Vec::from_iter(std::iter::once(header).chain(rows));
    let columns = Vec::from_iter((0..rows[0].len()).map(|column| {
        let widths = rows.iter().map(|row| row[column].chars().count());
        let width = widths.filter(|width| *width <= WIDEST).max().unwrap_or(0);
        (width, rows[1..].iter().all(|row| is_figure(&row[column])))
    }));
    let mut text = String::new();
    for row in &rows {
        for (cell, &(width, to_right)) in row.iter().zip(&columns) {
            text += &if to_right {
                format!("{cell:>width$}  ")
            } else {
                format!("{cell:width$}  ")
            };
        }
        text.truncate(text.trim_end_matches(' ').len());
        text.push('\n');
    }
    text
}

/// A heading, and what stands beneath it for one item.
pub type Column<'a, T> = (&'a str, fn(&T) -> String);

/// A [`table`] with a row for each item.
pub fn table_of<T, const N: usize>(items: &[T], columns: [Column<T>; N]) -> String {
    let rows = items.iter().map(|item| columns.map(|(_, cell)| cell(item)));
    table(columns.map(|(heading, _)| heading), rows)
}

fn is_figure(cell: &str) -> bool {
    let number = cell
        .trim_start_matches(">=")
        .trim_end_matches(" W")
        .trim_end_matches('%');
    cell == "missing"
        || number
            .chars()
            .all(|c| c.is_ascii_digit() || "-.".contains(c))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_cell_can_reorder_or_break_its_line() {
        let text = table(
            ["NAME"],
            [["a\u{202e}b\u{2066}\u{2028}\n\u{e9}".to_owned()]],
        );
        assert_eq!(text, "NAME\na\\u{202e}b\\u{2066}\\u{2028}\\n\u{e9}\n");
    }
}
