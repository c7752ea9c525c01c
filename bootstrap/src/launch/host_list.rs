//! Slurm's host lists, such as `gpu-a-[08-10,12],r[1-2]n[3-4]`.
//!
//! All of a list is checked, but only its beginning is expanded, so its ranges may be of any size.

use std::ops::RangeInclusive;

use crate::host::parse_host;

/// The most that Linux lets one environment variable hold.
const MAX_LIST_BYTES: usize = 128 << 10;

/// The first `limit` hosts of `list`. A valid list has at least one.
pub fn expand(list: &str, limit: usize) -> Option<Vec<String>> {
    if list.len() > MAX_LIST_BYTES {
        return None;
    }
    let mut in_brackets = false;
    let patterns = list.split(|c| {
        in_brackets = c == '[' || (in_brackets && c != ']');
        c == ',' && !in_brackets
    });
    let mut hosts = Vec::new();
    for text in patterns {
        let parts = pattern(text)?;
        // The first name shows that the pattern is valid, and so that it is short enough to expand.
        parse_host(&name(&parts, 0)?)?;
        let names = (0..).map_while(|index| name(&parts, index));
        for name in names.take(limit - hosts.len()) {
            hosts.push(parse_host(&name)?);
        }
    }
    Some(hosts)
}

/// Some text, and the bracketed ranges after it, each with the width of its numbers.
struct Part<'a> {
    stem: &'a str,
    ranges: Vec<(RangeInclusive<u64>, usize)>,
}

/// Parses one name, which may have any number of bracketed ranges.
fn pattern(mut text: &str) -> Option<Vec<Part<'_>>> {
    let mut parts = Vec::new();
    while let Some((stem, rest)) = text.split_once('[') {
        let (ranges, rest) = rest.split_once(']')?;
        parts.push(Part { stem, ranges: ranges.split(',').map(range).collect::<Option<_>>()? });
        text = rest;
    }
    parts.push(Part { stem: text, ranges: Vec::new() });
    Some(parts)
}

/// Parses `7` or `08-10`.
fn range(text: &str) -> Option<(RangeInclusive<u64>, usize)> {
    let number = |digits: &str| digits.parse::<u64>().ok().filter(|_| !digits.starts_with('+'));
    let (start, end) = text.split_once('-').unwrap_or((text, text));
    let (low, high) = (number(start)?, number(end)?);
    (low <= high && start.len() <= usize::from(u8::MAX)).then_some((low..=high, start.len()))
}

/// The pattern's name number `index`, if it has that many. The last brackets vary fastest.
fn name(parts: &[Part<'_>], mut index: u128) -> Option<String> {
    let count = |range: &RangeInclusive<u64>| u128::from(range.end() - range.start()) + 1;
    let mut pieces = Vec::new();
    for Part { stem, ranges } in parts.iter().rev() {
        let total = ranges.iter().map(|(range, _)| count(range)).sum::<u128>().max(1);
        let mut offset = index % total;
        index /= total;
        for (range, width) in ranges {
            if offset < count(range) {
                pieces.push(format!("{:0width$}", u128::from(*range.start()) + offset));
                break;
            }
            offset -= count(range);
        }
        pieces.push((*stem).into());
    }
    (index == 0).then(|| pieces.into_iter().rev().collect())
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn lists_as_slurm_writes_them() {
        for (list, first, is_alone) in [
            ("gpu-a-[08-10]", "gpu-a-08", false),
            ("x,y[001,003]", "x", false),
            ("r[1-2]n[3-4]", "r1n3", false),
            ("n[0-18446744073709551615]", "n0", false),
            ("10.0.0.[7-9]", "10.0.0.7", false),
            ("n[07].ib", "n07.ib", true),
            ("node", "node", true),
        ] {
            let hosts = expand(list, 2).unwrap();
            assert_eq!((&*hosts[0], hosts.len() == 1), (first, is_alone), "{list}");
        }
        for list in ["", "a[1-", "a[]", "a[2-1]", "a[[1]]", "a]", "a,,b", "a[+1]", "a,b[x]", "a b"]
        {
            assert_eq!(expand(list, 1), None, "{list}");
        }
        assert_eq!(expand(&("a,".repeat(MAX_LIST_BYTES) + "a"), 1), None);
    }

    /// A stem, then ranges as (start, further hosts, width).
    type Part = (String, Vec<(u32, u32, usize)>);

    /// The pattern as Slurm would write it, and every host in it.
    fn write_and_expand(parts: &[Part]) -> (String, Vec<String>) {
        let (mut text, mut hosts) = (String::new(), vec![String::new()]);
        for (stem, ranges) in parts {
            let (mut written, mut numbers) = (Vec::new(), Vec::new());
            for &(start, more, width) in ranges {
                let these: Vec<_> =
                    (start..=start + more).map(|n| format!("{n:0width$}")).collect();
                written.push(match &these[..] {
                    [first, .., last] => format!("{first}-{last}"),
                    only => only.concat(),
                });
                numbers.extend(these);
            }
            text += &format!("{stem}[{}]", written.join(","));
            let longer = |host: &String| -> Vec<_> {
                numbers.iter().map(|number| format!("{host}{stem}{number}")).collect()
            };
            hosts = hosts.iter().flat_map(longer).collect();
        }
        (text, hosts)
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: proptest::test_runner::RngSeed::Fixed(1),
            cases: 1_000,
            failure_persistence: None,
            ..ProptestConfig::default()
        })]

        #[test]
        fn it_agrees_with_a_full_expansion(
            list in vec(vec(("[a-z][a-z0-9-]{0,3}", vec((0..120u32, 0..3u32, 1..4usize), 1..3)), 1..3), 1..3),
            limit in 1..80usize,
        ) {
            let (texts, hosts): (Vec<_>, Vec<_>) = list.iter().map(|p| write_and_expand(p)).unzip();
            let expected = hosts.concat().into_iter().take(limit).collect();
            prop_assert_eq!(expand(&texts.join(","), limit), Some(expected));
        }

        #[test]
        fn any_text_gives_a_sound_name_or_nothing(list in r"[\[\],a01é-]{0,12}") {
            for host in expand(&list, 2).unwrap_or_default() {
                prop_assert!(host.chars().all(|c| c.is_ascii_digit() || "a-".contains(c)) && !host.is_empty());
            }
        }
    }
}
