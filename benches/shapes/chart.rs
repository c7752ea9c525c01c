//! The results as an SVG bar chart. It has no background, and its colours suit light and dark ones.

use crate::cluster::Cluster;
use crate::common::MIB;
use crate::contender::Library;
use crate::race::{Entry, Race};

const WIDTH: usize = 640;
const ROW: usize = 18;
const BAR_LEFT: usize = 120;
/// The length of a bar that reaches the wire limit.
const FULL_BAR: f64 = 400.0;
const INK: &str = "#767d86";
const OURS: &str = "#2f81f7";
const THEIRS: &str = "#9aa1aa";
const TITLE: &str = "Allreduce speed as a share of the wire limit (longer is better)";

pub fn svg(races: &[Race]) -> String {
    let mut parts = vec![text(0, ROW, r#"font-size="14" font-weight="bold""#, TITLE)];
    let mut y = ROW;
    for Race { cluster, entries } in races {
        let Cluster { name, summary, bytes, .. } = cluster;
        y += ROW * 5 / 3;
        let heading = format!("{name}: {summary}, {} MiB", bytes / MIB);
        parts.push(text(0, y, r#"font-weight="bold""#, &heading));
        for entry in entries {
            y += ROW;
            parts.push(row(y, entry, cluster.wire_limit_ms()));
        }
    }
    let (height, body) = (y + ROW / 2, parts.join("\n"));
    format!(
        "<svg xmlns=\"http://www.w3.org/2000/svg\" width=\"{WIDTH}\" height=\"{height}\" \
         viewBox=\"0 0 {WIDTH} {height}\" role=\"img\" font-family=\"sans-serif\" font-size=\"12\" \
         fill=\"{INK}\">\n<title>{TITLE}</title>\n{body}\n</svg>\n"
    )
}

fn row(y: usize, entry: &Entry, limit_ms: f64) -> String {
    let colour = if entry.contender.library == Library::Ringway { OURS } else { THEIRS };
    let bar = |share: f64, paint: &str| {
        let (top, width) = (y - 11, share * FULL_BAR);
        format!(r#"<rect x="{BAR_LEFT}" y="{top}" width="{width:.1}" height="13" rx="2" {paint}/>"#)
    };
    let (share, figure) = match entry.median() {
        Ok(sample) => (
            limit_ms / sample.ms,
            format!("{:.0}%, {:.0} ms", 100.0 * limit_ms / sample.ms, sample.ms),
        ),
        Err(word) => (0.0, word.into()),
    };
    [
        text(BAR_LEFT - 8, y, r#"text-anchor="end""#, &entry.contender.to_string()),
        bar(1.0, &format!(r#"fill="{THEIRS}" fill-opacity="0.2""#)),
        if share > 0.0 { bar(share, &format!(r#"fill="{colour}""#)) } else { String::new() },
        text(WIDTH - 4, y, r#"text-anchor="end""#, &figure),
    ]
    .concat()
}

fn text(x: usize, y: usize, attributes: &str, words: &str) -> String {
    format!(r#"<text x="{x}" y="{y}" {attributes}>{words}</text>"#)
}
