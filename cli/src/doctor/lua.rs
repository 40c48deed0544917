//! As much of Lua's syntax as it takes to add lines to a site's job_submit.lua.

use std::ops::Range;

enum Token<'a> {
    Comment,
    Word(&'a str),
    Other,
}

/// The length of a `[[...]]` or `[==[...]==]` at the start of `text`.
fn long_bracket(text: &str) -> Option<usize> {
    let level = text.strip_prefix('[')?.find(|c| c != '=')?;
    text[level + 1..].strip_prefix('[')?;
    let close = format!("]{}]", "=".repeat(level));
    Some(text.find(&close).map_or(text.len(), |at| at + close.len()))
}

fn quoted(text: &str, quote: char) -> usize {
    let mut is_escaped = false;
    for (at, c) in text.char_indices().skip(1) {
        if c == quote && !is_escaped {
            return at + 1;
        }
        is_escaped = c == '\\' && !is_escaped;
    }
    text.len()
}

fn tokens(script: &str) -> impl Iterator<Item = (Range<usize>, Token<'_>)> {
    let is_in_word = |c: char| c.is_ascii_alphanumeric() || c == '_';
    let mut at = 0;
    std::iter::from_fn(move || {
        let rest = &script[at..];
        let first = rest.chars().next()?;
        let (length, token) = if let Some(comment) = rest.strip_prefix("--") {
            let line = comment.find('\n').unwrap_or(comment.len());
            (2 + long_bracket(comment).unwrap_or(line), Token::Comment)
        } else if matches!(first, '"' | '\'') {
            (quoted(rest, first), Token::Other)
        } else if is_in_word(first) {
            let length = rest.find(|c| !is_in_word(c)).unwrap_or(rest.len());
            (length, Token::Word(&rest[..length]))
        } else {
            (long_bracket(rest).unwrap_or(first.len_utf8()), Token::Other)
        };
        at += length;
        Some((at - length..at, token))
    })
}

/// The script with blanks for its comments, so that all else keeps its place.
pub fn without_comments(script: &str) -> String {
    let mut code = String::new();
    for (range, token) in tokens(script) {
        let text = &script[range];
        match token {
            Token::Comment => {
                code.extend(text.bytes().map(|it| if it == b'\n' { '\n' } else { ' ' }))
            }
            _ => code += text,
        }
    }
    code
}

/// Where the script's own `return` is. Lua allows no statement after it.
pub fn final_return(script: &str) -> Option<usize> {
    let mut depth = 0;
    for (range, token) in tokens(script) {
        match token {
            Token::Word("function" | "if" | "do" | "repeat") => depth += 1,
            Token::Word("end" | "until") => depth -= 1,
            Token::Word("return") if depth == 0 => return Some(range.start),
            _ => {}
        }
    }
    None
}

#[cfg(test)]
mod tests {
    use super::*;

    const FUNCTION: &str = "function f() if a['end\\''] then return [[end]] end return 1 end";

    #[test]
    fn only_a_return_outside_blocks_strings_and_comments_is_final() {
        for rest in [
            "return slurm.SUCCESS -- end of script",
            "return slurm.SUCCESS\n--[==[ a ]] note\nend ]==]\n",
            "return\n  function() end",
        ] {
            let script = format!("{FUNCTION} {rest}");
            assert_eq!(final_return(&script), Some(FUNCTION.len() + 1), "{rest}");
        }
        let script = format!("{FUNCTION}\n--[[\nreturn ]] x = \"return\" -- return");
        assert_eq!(final_return(&script), None);
    }

    #[test]
    fn comments_become_blanks_of_their_size() {
        let code = without_comments("a = '--' --\u{e9}\n--[[b\n]]c");
        assert_eq!(code, "a = '--'     \n     \n  c");
    }
}
