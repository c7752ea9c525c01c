//! Hosts, speeds and commands in words.

use std::collections::BTreeMap;

/// The most groups and ranges that a list of hosts shows.
const MAX_ITEMS: usize = 12;

/// `node[001-004,007],login`, as Slurm writes it.
pub(crate) fn hosts<'a>(names: impl IntoIterator<Item = &'a str>) -> String {
    let mut groups = BTreeMap::<_, Vec<(u64, &str)>>::new();
    for name in names {
        // The last number before the domain counts.
        let host = name.split('.').next().unwrap_or(name);
        let end = host.trim_end_matches(|c: char| !c.is_ascii_digit()).len();
        let start = name[..end].trim_end_matches(|c: char| c.is_ascii_digit()).len();
        let (key, number) = match name[start..end].parse() {
            Ok(number) => ((&name[..start], Some(&name[end..])), (number, &name[start..end])),
            Err(_) => ((name, None), (0, "")),
        };
        groups.entry(key).or_default().push(number);
    }
    let (mut shown, mut room, mut hidden) = (Vec::new(), MAX_ITEMS, 0);
    for ((prefix, suffix), mut numbers) in groups {
        numbers.sort_unstable();
        numbers.dedup();
        let follows = |(a, text): &(u64, &str), (b, next): &(u64, &str)| {
            a.checked_add(1) == Some(*b) && format!("{b:0width$}", width = text.len()) == *next
        };
        let runs: Vec<_> = numbers.chunk_by(follows).collect();
        let (runs, rest) = runs.split_at(runs.len().min(room));
        (room, hidden) =
            (room - runs.len(), hidden + rest.iter().map(|run| run.len()).sum::<usize>());
        let run = |run: &&[(u64, &str)]| match run {
            [(_, first), .., (_, last)] => format!("{first}-{last}"),
            _ => run[0].1.to_owned(),
        };
        let (ranges, suffix) =
            (runs.iter().map(run).collect::<Vec<_>>().join(","), suffix.unwrap_or(""));
        match runs {
            [] => {}
            [[_]] => shown.push(format!("{prefix}{ranges}{suffix}")),
            _ => shown.push(format!("{prefix}[{ranges}]{suffix}")),
        }
    }
    if hidden == 0 { shown.join(",") } else { format!("{} and {hidden} more", shown.join(",")) }
}

/// `a, b and c`, of at most six.
pub(crate) fn list(items: impl IntoIterator<Item = String>) -> String {
    let mut items: Vec<_> = items.into_iter().collect();
    if items.len() > 6 {
        let more = items.split_off(5).len();
        items.push(format!("{more} more"));
    }
    ringway_base::text::list(&items)
}

pub(crate) fn speed(mbps: f32) -> String {
    match mbps {
        ..10.0 => format!("{mbps:.1} Mbit/s"),
        ..999.5 => format!("{mbps:.0} Mbit/s"),
        ..10_000.0 => format!("{:.1} Gbit/s", mbps / 1e3),
        _ => format!("{:.0} Gbit/s", mbps / 1e3),
    }
}

pub(crate) fn percent(fraction: f32) -> String {
    let percent = 100.0 * fraction;
    let decimals = match percent {
        0.0 | 9.95.. => 0,
        ..0.995 => 2,
        _ => 1,
    };
    format!("{percent:.decimals$}%")
}

/// One word of a shell's command, whatever `text` has in it.
pub(crate) fn quoted(text: &str) -> String {
    let plain = |c: char| c.is_ascii_alphanumeric() || "=_-.:,".contains(c);
    if text.chars().all(plain) { text.into() } else { format!("'{}'", text.replace('\'', r"'\''")) }
}

#[test]
fn lists_of_hosts_are_compressed_and_bounded() {
    let cases = [
        ("node002 node001 node004 node003 node245", "node[001-004,245]"),
        ("n9 n10 n09 login gpu1-ib.lan gpu2-ib.lan", "gpu[1-2]-ib.lan,login,n[09,9-10]"),
        ("node7 é1é 99999999999999999999999", "99999999999999999999999,node7,é1é"),
    ];
    for (names, expected) in cases {
        assert_eq!(hosts(names.split(' ')), expected);
    }
    let odd: Vec<_> = (0..100).map(|n| format!("n{}", 2 * n + 1)).collect();
    assert_eq!(
        hosts(odd.iter().map(String::as_str)),
        "n[1,3,5,7,9,11,13,15,17,19,21,23] and 88 more"
    );
}
