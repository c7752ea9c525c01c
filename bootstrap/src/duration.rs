//! Durations as people type them.

use std::time::Duration;

use crate::deadline::FOREVER;

/// What [`parse_duration`] accepts, in words for an error message.
pub const DURATION_FORMS: &str = "a positive duration such as 30, 1.5s, 500ms or 1h30m, or none";

/// Reads `30`, `1.5`, `30s`, `5m`, `1h 30m` or `500MS`; `none` gives `Some(None)`. A bare number is
/// seconds. Zero and negative values are refused, and one over thirty years counts as thirty years,
/// so the result can be added to an `Instant`.
pub fn parse_duration(text: &str) -> Option<Option<Duration>> {
    let text = text.trim().to_ascii_lowercase();
    if text == "none" {
        return Some(None);
    }
    let seconds = if text.chars().all(is_numeric) { text.parse().ok()? } else { sum(&text)? };
    let duration = Duration::from_secs_f64(f64::min(seconds, FOREVER.as_secs_f64()));
    (!duration.is_zero()).then_some(Some(duration))
}

/// The seconds in a run of terms. humantime knows the units; the sum is taken in floating point,
/// where it cannot overflow.
fn sum(mut text: &str) -> Option<f64> {
    let mut seconds = 0.0;
    while !text.is_empty() {
        let (number, rest) = split_while(text, is_numeric);
        let (unit, rest) = split_while(rest, char::is_alphabetic);
        let unit = humantime::parse_duration(&format!("1{unit}")).ok()?;
        seconds += number.parse::<f64>().ok()? * unit.as_secs_f64();
        text = rest;
    }
    Some(seconds)
}

fn split_while(text: &str, keep: fn(char) -> bool) -> (&str, &str) {
    let (head, rest) = text.split_at(text.find(|c| !keep(c)).unwrap_or(text.len()));
    (head, rest.trim_start())
}

fn is_numeric(c: char) -> bool {
    c.is_ascii_digit() || c == '.'
}
