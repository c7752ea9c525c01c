//! `--hosts` and `--hostfile`: which hosts a job runs on, and how many ranks each of them gets.

use std::collections::HashMap;
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use ringway_base::{MAX_WORLD, text};
use ringway_bootstrap::{expand_hosts, parse_host};

use super::local::is_of_another_job;
use super::{MAX_RANKS, Place};
use crate::command::failure::Failure;
use crate::command::text_file;

const MAX_HOSTS: usize = 4096;
const MAX_FILE_MIB: u64 = 4;
const FORMS: &str = "write hosts as node1, user@node1, node[01-16], node1:4 or node1 slots=4";
/// The variables that other hosts get from this one, and the prefixes of further ones.
const PASSED: [&str; 5] =
    ["PATH", "LD_LIBRARY_PATH", "VIRTUAL_ENV", "CONDA_PREFIX", "OMP_NUM_THREADS"];
const PASSED_PREFIXES: [&str; 5] = ["RINGWAY_", "GLOO_", "NCCL_", "TORCH_", "PYTHON"];
/// These describe the one host that they are set on.
const OF_ONE_HOST: [&str; 2] = ["RINGWAY_ADVERTISE", "RINGWAY_ISLAND"];

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("any_hosts").args(["hosts", "hostfile"]))]
pub struct Hosts {
    /// Start the ranks on these hosts through ssh, such as node[01-16] or node1:4,node2:4
    #[arg(long, value_name = "LIST")]
    hosts: Vec<String>,

    /// The same, for the hosts in a file as mpirun or DeepSpeed reads it
    #[arg(long, value_name = "FILE")]
    hostfile: Option<PathBuf>,

    /// Also give the ranks on those hosts this variable
    #[arg(long, value_name = "NAME[=VALUE]", requires = "any_hosts")]
    env: Vec<OsString>,
}

#[derive(Debug, PartialEq, Eq)]
pub struct Host {
    /// As ssh takes it: `node1`, or `user@node1`.
    pub destination: String,
    pub ranks: usize,
}

/// How many ranks a host gets if the user gives no total.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Slots {
    All,
    One,
}

/// The hosts in order of first mention. The slots of a host that is named again add up.
#[derive(Default)]
struct List {
    hosts: Vec<Host>,
    indexes: HashMap<String, usize>,
    /// Whether the slots are limits that the user has stated.
    has_slots: bool,
}

impl Hosts {
    pub fn are_given(&self) -> bool {
        !self.hosts.is_empty() || self.hostfile.is_some()
    }

    /// Where to start `ranks` ranks, or as many as `slots` says. It is `None` if the user has named neither ranks nor hosts.
    pub fn place(&self, ranks: Option<usize>, slots: Slots) -> Result<Option<Place>, Failure> {
        if !self.are_given() {
            return Ok(ranks.map(|ranks| Place::Here { ranks }));
        }
        let mut list = List::default();
        let source = self.hostfile.as_ref().map_or("--hosts".into(), |path| format!("{path:?}"));
        let text = self.hostfile.as_ref().map_or_else(
            || Ok(self.hosts.join("\n")),
            |path| text_file::read(path, MAX_FILE_MIB),
        )?;
        for (number, line) in (1..).zip(text.lines().flat_map(|line| line.split('\r'))) {
            let place = if self.hostfile.is_some() {
                format!("{source}, line {number}")
            } else {
                source.clone()
            };
            list.add_line(line)
                .map_err(|why| Failure::usage(format!("{place}: {why}\n  {FORMS}")))?;
        }
        let hosts =
            list.deal(ranks, slots).map_err(|why| Failure::usage(format!("{source} {why}")))?;
        Ok(Some(Place::Hosts(hosts, self.variables()?)))
    }

    fn variables(&self) -> Result<Vec<(OsString, OsString)>, Failure> {
        let is_passed = |name: &OsStr| {
            let has_prefix =
                PASSED_PREFIXES.iter().any(|prefix| name.as_bytes().starts_with(prefix.as_bytes()));
            let is_among = |names: &[&str]| names.iter().any(|one| name == *one);
            (has_prefix || is_among(&PASSED)) && !is_among(&OF_ONE_HOST) && !is_of_another_job(name)
        };
        let named = |item: &OsString| {
            let mut parts = item.as_bytes().splitn(2, |&byte| byte == b'=').map(OsStr::from_bytes);
            let name = parts
                .next()
                .filter(|name| !name.is_empty())
                .ok_or(Failure::usage("--env needs a name"))?;
            let value = parts.next().map(OsString::from).or_else(|| std::env::var_os(name));
            Ok((
                name.into(),
                value
                    .ok_or_else(|| Failure::usage(format!("--env {name:?}: it is not set here")))?,
            ))
        };
        std::env::vars_os()
            .filter(|(name, _)| is_passed(name))
            .map(Ok)
            .chain(self.env.iter().map(named))
            .collect()
    }
}

impl Host {
    /// Its name, without the user's.
    pub fn name(&self) -> &str {
        self.destination.rsplit('@').next().unwrap_or_default()
    }
}

impl List {
    fn add_line(&mut self, line: &str) -> Result<(), String> {
        let line = line.split('#').next().unwrap_or_default();
        let line = Vec::from_iter(line.split('=').map(str::trim)).join("=");
        let mut in_brackets = false;
        let words = line.split(|c: char| {
            in_brackets = c == '[' || (in_brackets && c != ']');
            !in_brackets && (c == ',' || c.is_whitespace())
        });
        // Each pattern, with its slots and its `max_slots`.
        let mut items = Vec::<(&str, [Option<usize>; 2])>::new();
        for word in words.map(|word| word.trim_matches(['"', '\''])).filter(|word| !word.is_empty())
        {
            // MPICH's choice of an interface is for its own traffic.
            let word = word.split(":ifhn=").next().unwrap_or_default();
            let Some((key, value)) = word.split_once('=') else {
                // A bare IPv6 address has colons of its own.
                let counted = word
                    .rsplit_once(':')
                    .filter(|(host, _)| !host.contains(':') || host.ends_with(']'));
                let slots = counted.map(|(_, count)| parse_slots(count)).transpose()?;
                items.push((counted.map_or(word, |(host, _)| host), [slots, None]));
                continue;
            };
            let index = match &*key.to_ascii_lowercase().replace('-', "_") {
                "slots" | "cpu" | "count" => 0,
                "max_slots" => 1,
                "ifhn" => continue,
                _ => {
                    return Err(format!(
                        "{} is not understood; put ssh's options in ~/.ssh/config",
                        shown(word)
                    ));
                }
            };
            let (_, counts) =
                items.last_mut().ok_or_else(|| format!("{} has no host before it", shown(word)))?;
            counts[index] = Some(parse_slots(value)?);
        }
        items.into_iter().try_for_each(|(pattern, [slots, most])| self.add(pattern, slots.or(most)))
    }

    fn add(&mut self, item: &str, slots: Option<usize>) -> Result<(), String> {
        let (user, pattern) = item.split_at(item.rfind('@').map_or(0, |at| at + 1));
        let is_plain = |c: char| c.is_alphanumeric() || "-._@".contains(c);
        let pattern = pattern.replace(char::is_whitespace, "");
        let names = parse_host(&pattern)
            .map(|name| vec![name])
            .or_else(|| expand_hosts(&pattern, MAX_HOSTS + 1));
        let is_valid = user != "@"
            && user.chars().all(is_plain)
            && !item.starts_with('-')
            && !pattern.starts_with('-');
        for name in
            names.filter(|_| is_valid).ok_or_else(|| format!("{} is not a host", shown(item)))?
        {
            let (destination, next) = (format!("{user}{name}"), self.hosts.len());
            let index = *self.indexes.entry(destination.to_ascii_lowercase()).or_insert(next);
            self.hosts.extend((index == next).then_some(Host { destination, ranks: 0 }));
            self.hosts[index].ranks += slots.unwrap_or(1);
            self.has_slots |= slots.is_some() || index < next;
        }
        if self.hosts.len() > MAX_HOSTS {
            Err(format!("a job has at most {MAX_HOSTS} hosts"))
        } else {
            Ok(())
        }
    }

    /// A total fills the slots in order, as mpirun does. Where no slots are stated, it is spread evenly.
    fn deal(self, total: Option<usize>, slots: Slots) -> Result<Vec<Host>, String> {
        let Self { mut hosts, has_slots, .. } = self;
        let (count, all_slots) = (hosts.len(), hosts.iter().map(|host| host.ranks).sum::<usize>());
        let mut left = total.unwrap_or(all_slots);
        if has_slots && left > all_slots {
            return Err(format!("has {all_slots} slots, and --ranks asks for {left}"));
        }
        for (index, host) in hosts.iter_mut().enumerate() {
            host.ranks = match total {
                None if slots == Slots::One => host.ranks.min(1),
                Some(_) if !has_slots => left.div_ceil(count - index),
                _ => host.ranks.min(left),
            };
            left -= host.ranks;
        }
        hosts.retain(|host| host.ranks > 0);
        match (
            hosts.iter().map(|host| host.ranks).sum::<usize>(),
            hosts.iter().find(|host| host.ranks > MAX_RANKS),
        ) {
            (0, _) => Err("names no host that has a slot".into()),
            (_, Some(host)) => Err(format!("gives {} over {MAX_RANKS} ranks", host.destination)),
            (ranks, _) if ranks > MAX_WORLD as usize => {
                Err(format!("has {ranks} slots, and a job has at most {MAX_WORLD} ranks"))
            }
            _ => Ok(hosts),
        }
    }
}

fn parse_slots(text: &str) -> Result<usize, String> {
    let slots = text.trim_matches(['"', '\'']).parse().ok().filter(|&slots| slots <= MAX_RANKS);
    slots.ok_or_else(|| {
        format!(
            "{} is not a number of slots up to {MAX_RANKS}; put a port in ~/.ssh/config",
            shown(text)
        )
    })
}

fn shown(word: &str) -> String {
    format!("\"{}\"", text::printable(word, 100))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn deal(text: &str, total: Option<usize>, slots: Slots) -> Result<String, String> {
        let mut list = List::default();
        text.lines().try_for_each(|line| list.add_line(line))?;
        let hosts = list
            .deal(total, slots)?
            .into_iter()
            .map(|host| format!("{}*{}", host.destination, host.ranks));
        Ok(Vec::from_iter(hosts).join(" "))
    }

    #[test]
    fn hosts_are_read_as_each_launcher_writes_them() {
        for (text, expected) in [
            ("a:2:ifhn=10.0.0.1\nb ifhn=b-ib", "a*2 b*1"),
            ("a, b  c", "a*1 b*1 c*1"),
            ("n[08-10, 12]:2", "n08*2 n09*2 n10*2 n12*2"),
            (
                "# mine\na slots=4 max_slots=8 # big\n\nb\tSlots = 2\nc max-slots=3\nd slots=0",
                "a*4 b*2 c*3",
            ),
            ("a\nA\nb\na", "a*3 b*1"),
            ("'me@a:2' \"b\"", "me@a*2 b*1"),
            (
                "me@10.0.0.[1-2] fd00::1 [fd00::2]:3",
                "me@10.0.0.1*1 me@10.0.0.2*1 fd00::1*1 fd00::2*3",
            ),
        ] {
            assert_eq!(deal(text, None, Slots::All).unwrap(), expected, "{text}");
        }
    }

    #[test]
    fn a_total_fills_the_slots_or_is_spread() {
        assert_eq!(deal("a:4 b:4 c:4", Some(6), Slots::All).unwrap(), "a*4 b*2");
        assert_eq!(deal("a b c", Some(7), Slots::All).unwrap(), "a*3 b*2 c*2");
        assert_eq!(deal("a:4 b:4", None, Slots::One).unwrap(), "a*1 b*1");
        assert_eq!(
            deal("a:4 b", Some(6), Slots::All).unwrap_err(),
            "has 5 slots, and --ranks asks for 6"
        );
    }

    #[test]
    fn what_is_no_host_is_refused_by_name() {
        for (text, words) in [
            ("-oProxyCommand", "\"-oProxyCommand\" is not a host"),
            ("a$(id)", "\"a$(id)\" is not a host"),
            ("x;y@a", "is not a host"),
            ("a 4", "\"4\" is not a host"),
            ("a:2222", "put a port in ~/.ssh/config"),
            ("a port=22", "\"port=22\" is not understood"),
            ("slots=2", "has no host before it"),
            ("n[1-99999999999]", "at most 4096 hosts"),
            ("# nothing", "names no host"),
        ] {
            let error = deal(text, None, Slots::All).unwrap_err();
            assert!(error.contains(words), "{text}: {error}");
        }
    }
}
