//! Text for messages: other people's strings made safe for a terminal, lists of ranks, durations.

use std::time::Duration;

/// `text` on one line, with control characters escaped, cut to about `max_bytes`.
pub fn printable(text: &str, max_bytes: usize) -> String {
    escape(text, max_bytes, false)
}

/// As [`printable`], but line breaks stay.
pub fn printable_lines(text: &str, max_bytes: usize) -> String {
    escape(text, max_bytes, true)
}

fn escape(text: &str, max_bytes: usize, keep_lines: bool) -> String {
    let mut out = String::new();
    for c in text.chars() {
        if out.len() >= max_bytes {
            out.push_str("...");
            break;
        }
        let reorders = matches!(c, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
        if reorders || (c.is_control() && !(keep_lines && c == '\n')) {
            out.extend(c.escape_default());
        } else {
            out.push(c);
        }
    }
    out
}

/// The items of a list as people type it: separated by commas or spaces, and perhaps in quotes.
pub fn list_items(list: &str) -> impl Iterator<Item = &str> {
    let words = list.split(|c: char| c == ',' || c.is_whitespace());
    words.map(|word| word.trim_matches(['"', '\''])).filter(|word| !word.is_empty())
}

/// A line for the headings and for each row, in columns that are aligned left and have `gap` between them.
pub fn table<const N: usize>(
    headings: [&str; N],
    rows: impl Iterator<Item = [String; N]>,
    gap: &str,
) -> String {
    let rows: Vec<_> = [headings.map(String::from)].into_iter().chain(rows).collect();
    let width = |column: usize| rows.iter().map(|row| row[column].chars().count()).max();
    let widths: [usize; N] = std::array::from_fn(|column| width(column).unwrap_or(0));
    let line = |row: &[String; N]| {
        let cells = row.iter().zip(widths).map(|(cell, width)| format!("{cell:width$}"));
        format!("{}\n", cells.collect::<Vec<_>>().join(gap).trim_end())
    };
    rows.iter().map(line).collect()
}

/// `rank 3`, or `ranks 0-5, 7 and 9`. The ranks must ascend. A long list ends in a count.
pub fn ranks(ranks: impl IntoIterator<Item = u32>) -> String {
    const MAX_SPANS: usize = 12;
    let ranks = Vec::from_iter(ranks);
    let mut spans = ranks.chunk_by(|a, b| a.checked_add(1) == Some(*b));
    let show = |span: &[u32]| match span {
        [first, .., last] => format!("{first}-{last}"),
        _ => span[0].to_string(),
    };
    let mut items: Vec<_> = spans.by_ref().take(MAX_SPANS).map(show).collect();
    if let more @ 1.. = spans.flatten().count() {
        items.push(format!("{more} more"));
    }
    match ranks[..] {
        [] => "no rank".into(),
        [rank] => format!("rank {rank}"),
        _ => format!("ranks {}", list(&items)),
    }
}

/// `a, b and c`
pub fn list(items: &[String]) -> String {
    match items.split_last() {
        Some((last, rest @ [_, ..])) => format!("{} and {last}", rest.join(", ")),
        _ => items.concat(),
    }
}

/// A duration as a person would say it: `250ms`, `1.5s`, `30s`, `5m`, `1h30m`.
pub fn duration(duration: Duration) -> String {
    let seconds = duration.as_secs();
    let two = |large: u64, large_unit: &str, small: u64, small_unit: &str| match small {
        0 => format!("{large}{large_unit}"),
        _ => format!("{large}{large_unit}{small}{small_unit}"),
    };
    match (seconds, duration.subsec_millis()) {
        (0, millis) => format!("{millis}ms"),
        (1..10, millis @ 100..) => format!("{seconds}.{}s", millis / 100),
        (..60, _) => format!("{seconds}s"),
        (..3600, _) => two(seconds / 60, "m", seconds % 60, "s"),
        _ => two(seconds / 3600, "h", seconds % 3600 / 60, "m"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn terminal_codes_are_escaped() {
        assert_eq!(printable("a\x1b[2J\nb\u{202e}é", 99), "a\\u{1b}[2J\\nb\\u{202e}é");
        assert_eq!(printable_lines("a\r\nb", 99), "a\\r\nb");
        assert_eq!(printable("abcdef", 3), "abc...");
    }

    #[test]
    fn ranks_are_compressed() {
        assert_eq!(ranks([]), "no rank");
        assert_eq!(ranks([3]), "rank 3");
        assert_eq!(ranks([0, 1, 2, 3, 4, 5, 7]), "ranks 0-5 and 7");
        assert_eq!(ranks([0, 2, 4, 5]), "ranks 0, 2 and 4-5");
        assert!(ranks((0..1000).step_by(2)).ends_with("20, 22 and 488 more"));
    }

    #[test]
    fn durations_are_short() {
        let all = [250, 1000, 1550, 30_400, 90_000, 300_000, 5_400_000].map(Duration::from_millis);
        assert_eq!(all.map(duration), ["250ms", "1s", "1.5s", "30s", "1m30s", "5m", "1h30m"]);
    }
}
