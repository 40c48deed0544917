//! Undoes what terminals and mail do to a command's output.

/// Narrower text is not taken to be wrapped.
const MIN_WRAP_WIDTH: usize = 40;

/// The lines of the output, without mail quoting, colours and prompts.
///
/// A terminal breaks lines in the middle of words, all at one width. Such a line is joined with
/// the next unless that one `starts_anew`. Breaks between words are left for the reader to skip.
pub fn lines(text: &str, starts_anew: impl Fn(&str) -> bool) -> Vec<String> {
    let text = without_colours(text).replace('\u{a0}', " ");
    let text = text.replace('\u{feff}', "");
    let lines: Vec<&str> = (text.lines().flat_map(|line| line.split('\r')))
        .map(unquoted)
        .map(|line| if is_prompt(line) { "" } else { line })
        .collect();
    // The mail around the output may be wider than the terminal was.
    let of_output = lines.iter().filter(|line| is_slurm_output(line));
    let width = of_output.map(|line| line.len()).max().unwrap_or(0);
    // Some line is always the longest, so one alone does not show that the text was wrapped.
    let is_wrapped = lines.iter().filter(|line| line.len() == width).count() > 1;
    let starts_anew = |line| starts_anew(line) || !is_wrapped && is_prose(line);
    let mut joined: Vec<String> = Vec::new();
    let mut was_full = false;
    for line in lines {
        match joined.last_mut() {
            Some(last) if was_full && !starts_anew(line) => *last += line,
            _ => joined.push(line.to_owned()),
        }
        was_full = line.len() == width && width >= MIN_WRAP_WIDTH;
    }
    joined
}

fn is_slurm_output(line: &str) -> bool {
    line.contains('=') || line.contains("UUID") || line.contains("slurmd:")
}

/// A line such as "Thanks for any help" or "Regards,".
fn is_prose(line: &str) -> bool {
    let mut letters = line.chars();
    letters.next().is_some_and(char::is_uppercase)
        && letters.all(|c| c.is_alphabetic() || " ,.?!'".contains(c))
        && line.contains(char::is_lowercase)
}

fn unquoted(mut line: &str) -> &str {
    while let Some(rest) = line.trim_start().strip_prefix(['>', '|']) {
        line = rest.strip_prefix(' ').unwrap_or(rest);
    }
    line
}

/// `$ cmd`, `# cmd`, `user@host:~$ cmd` or `[user@host dir]# cmd`.
fn is_prompt(line: &str) -> bool {
    let line = line.trim_start();
    let Some(end) = line.find(['$', '#', '%']) else {
        return false;
    };
    let (prompt, command) = (&line[..end], &line[end + 1..]);
    (command.is_empty() || command.starts_with(' '))
        && !prompt.contains('=')
        && (prompt.contains('@') || !prompt.contains(' '))
}

fn without_colours(text: &str) -> String {
    let mut parts = text.split("\u{1b}[");
    let mut plain = parts.next().unwrap_or_default().to_owned();
    for part in parts {
        let sequence = part.split_once(|c: char| c.is_ascii_alphabetic());
        plain += sequence.map_or("", |(_, rest)| rest);
    }
    plain
}

/// The text without white space, for finding a phrase wherever its lines were broken.
pub fn squeezed(text: &str) -> String {
    text.split_whitespace().collect()
}

/// Whether a line starts with one of these keys and then `=` or `:`.
pub fn starts_with_key(line: &str, keys: &str) -> bool {
    let line = line.trim_start();
    let key = line.split(['=', ':']).next().unwrap_or_default();
    key.len() < line.len() && keys.split(' ').any(|known| known == key)
}
