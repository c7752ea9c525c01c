//! Pieces of error messages.

const MAX_CHARS: usize = 400;
const MAX_RUNS: usize = 16;

/// Anyone's `bytes`, as one bounded line that cannot steer a terminal.
pub(crate) fn printable(bytes: &[u8]) -> String {
    let text = String::from_utf8_lossy(bytes);
    let mut chars = text.chars();
    let mut line = String::new();
    for c in chars.by_ref().take(MAX_CHARS) {
        match c {
            '\\' | '\'' | '"' => line.push(c),
            _ => line.extend(c.escape_debug()),
        }
    }
    if chars.next().is_some() {
        line.push_str("...");
    }
    line
}

/// "rank 3", or "ranks 0-2, 5".
pub(crate) fn ranks(ranks: &[usize]) -> String {
    let mut runs = ranks.chunk_by(|a, b| a + 1 == *b);
    let show = |run: &[usize]| match run {
        [first, .., last] => format!("{first}-{last}"),
        _ => run[0].to_string(),
    };
    let shown: Vec<_> = runs.by_ref().take(MAX_RUNS).map(show).collect();
    let noun = if ranks.len() == 1 { "rank" } else { "ranks" };
    match runs.flatten().count() {
        0 => format!("{noun} {}", shown.join(", ")),
        more => format!("{noun} {} and {more} more", shown.join(", ")),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn foreign_text_is_escaped_and_cut() {
        assert_eq!(printable("a\x1b[2J\n\u{202e}é'".as_bytes()), r"a\u{1b}[2J\n\u{202e}é'");
        assert_eq!(printable(b"\xff"), "\u{fffd}");
        assert_eq!(printable(&[b'x'; 5000]).len(), MAX_CHARS + 3);
    }

    #[test]
    fn ranks_are_shown_in_runs_up_to_a_limit() {
        assert_eq!(ranks(&[3]), "rank 3");
        assert_eq!(ranks(&[0, 1, 2, 5]), "ranks 0-2, 5");
        assert!(ranks(&Vec::from_iter((0..200).step_by(2))).ends_with("28, 30 and 84 more"));
    }
}
