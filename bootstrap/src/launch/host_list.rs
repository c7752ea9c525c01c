//! Slurm's host lists, such as `gpu-a-[08-10,12],r[1-2]n[3-4]`.
//!
//! A list is checked in one pass and never expanded, so its ranges may be of any size.

use crate::address::parse_host;

/// The most that Linux lets one environment variable hold.
const MAX_LIST_BYTES: usize = 128 << 10;

/// All that a rendezvous needs to know about a list.
#[derive(Debug, PartialEq, Eq)]
pub struct Hosts {
    pub first: String,
    /// Whether the list has no other host.
    pub is_alone: bool,
}

pub fn parse(list: &str) -> Option<Hosts> {
    if list.len() > MAX_LIST_BYTES {
        return None;
    }
    let mut in_brackets = false;
    let mut patterns = list.split(|c| {
        in_brackets = c == '[' || (in_brackets && c != ']');
        c == ',' && !in_brackets
    });
    let hosts = pattern(patterns.next()?)?;
    patterns
        .try_fold(hosts, |hosts, next| pattern(next).and(Some(Hosts { is_alone: false, ..hosts })))
}

/// Parses one name, which may have any number of bracketed ranges.
fn pattern(mut text: &str) -> Option<Hosts> {
    let (mut first, mut is_alone) = (String::new(), true);
    while let Some((stem, rest)) = text.split_once('[') {
        let (ranges, rest) = rest.split_once(']')?;
        let mut ranges = ranges.split(',');
        let (start, is_single) = range(ranges.next()?)?;
        is_alone =
            ranges.try_fold(is_alone && is_single, |_, next| range(next).and(Some(false)))?;
        first.extend([stem, start]);
        text = rest;
    }
    Some(Hosts { first: parse_host(&(first + text))?, is_alone })
}

/// The first number of `7` or `08-10` as it is written, and whether it is the only one.
fn range(text: &str) -> Option<(&str, bool)> {
    let number = |digits: &str| digits.parse::<u64>().ok().filter(|_| !digits.starts_with('+'));
    let (start, end) = text.split_once('-').unwrap_or((text, text));
    let (low, high) = (number(start)?, number(end)?);
    (low <= high).then_some((start, low == high))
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
            assert_eq!(parse(list), Some(Hosts { first: first.into(), is_alone }), "{list}");
        }
        for list in ["", "a[1-", "a[]", "a[2-1]", "a[[1]]", "a]", "a,,b", "a[+1]", "a,b[x]", "a b"]
        {
            assert_eq!(parse(list), None, "{list}");
        }
        assert_eq!(parse(&("a,".repeat(MAX_LIST_BYTES) + "a")), None);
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
        ) {
            let (texts, hosts): (Vec<_>, Vec<_>) = list.iter().map(|p| write_and_expand(p)).unzip();
            let hosts = hosts.concat();
            let expected = Hosts { first: hosts[0].clone(), is_alone: hosts.len() == 1 };
            prop_assert_eq!(parse(&texts.join(",")), Some(expected));
        }

        #[test]
        fn any_text_gives_a_sound_name_or_nothing(list in r"[\[\],a01é-]{0,12}") {
            if let Some(Hosts { first, .. }) = parse(&list) {
                prop_assert!(first.chars().all(|c| "a01-".contains(c)) && !first.is_empty());
            }
        }
    }
}
