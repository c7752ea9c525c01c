//! A builder's values and the environment's, merged and checked.

mod forwarding;

use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::time::Duration;

use forwarding::{Advertised, PORTS_FORMS, parse_ports};
use ringway_base::log::Filter;
use ringway_base::{Fault, FaultKind, text};
use ringway_bootstrap::{DURATION_FORMS, FOREVER, RendezvousAddress, Variables, parse_duration};
use ringway_collectives::schedule::Algorithm;
use ringway_control::encryption;
use ringway_control::key::Key;
use ringway_transport::interface::Policy;
use ringway_transport::rails::MAX_RAILS;
use ringway_transport::verbs;

use crate::{Config, Transport};

/// All of ringway's variables. Any other `RINGWAY_*` gets a warning.
pub(crate) const VARIABLES: [&str; 20] = [
    "RINGWAY_ADVERTISE",
    "RINGWAY_ALGO",
    "RINGWAY_DEAD_AFTER",
    "RINGWAY_ENCRYPT",
    "RINGWAY_HCA",
    "RINGWAY_IFNAME",
    "RINGWAY_INIT_TIMEOUT",
    "RINGWAY_ISLAND",
    "RINGWAY_JOB",
    "RINGWAY_JOIN",
    "RINGWAY_LOG",
    "RINGWAY_OWN_PORT",
    "RINGWAY_PLACEMENT",
    "RINGWAY_PORTS",
    "RINGWAY_RENDEZVOUS",
    // The PyTorch package reads this one.
    "RINGWAY_REPLACE_GLOO",
    "RINGWAY_STREAMS",
    "RINGWAY_TIMEOUT",
    "RINGWAY_TOKEN",
    "RINGWAY_TRANSPORT",
];

#[derive(Clone)]
pub(crate) struct Settings {
    pub(crate) log: Filter,
    /// `None` leaves the choice to the cost model.
    pub(crate) algorithm: Option<Algorithm>,
    pub(crate) transports: Vec<Transport>,
    pub(crate) encryption: encryption::Policy,
    pub(crate) home: Option<PathBuf>,
    pub(crate) interfaces: Policy,
    pub(crate) adapters: verbs::Filter,
    pub(crate) streams: u8,
    pub(crate) island: Option<String>,
    /// Whether the user has given that label.
    pub(crate) pins_layout: bool,
    pub(crate) ports: Option<RangeInclusive<u16>>,
    /// The port that the launcher has kept for this rank.
    pub(crate) own_port: Option<u16>,
    pub(crate) advertised: Advertised,
    pub(crate) init_timeout: Option<Duration>,
    pub(crate) awaits_network: bool,
    pub(crate) timeout: Option<Duration>,
    pub(crate) dead_after: Option<Duration>,
}

impl Settings {
    pub(crate) fn read(config: &Config, variables: &Variables) -> Result<Self, Fault> {
        let names = Algorithm::ALL.map(Algorithm::name).join(", ");
        let algorithm = or_read(config.algorithm.map(crate::Algorithm::forced), || {
            variables.parse("RINGWAY_ALGO", &format!("one of auto, {names}"), |text| {
                let named =
                    Algorithm::ALL.into_iter().find(|one| one.name().eq_ignore_ascii_case(text));
                (named.is_some() || text.eq_ignore_ascii_case("auto")).then_some(named)
            })
        })?;
        let limit = |set: Option<Option<Duration>>, name: &str, default_seconds| {
            if set == Some(Some(Duration::ZERO)) {
                let text = format!("the builder's value for {name} is zero; give more, or None");
                return Err(Fault::new(FaultKind::Config, text));
            }
            let set = set.map(|limit| limit.map(|limit| limit.min(FOREVER)));
            let limit = or_read(set, || variables.parse(name, DURATION_FORMS, parse_duration))?;
            Ok(limit.unwrap_or(Some(Duration::from_secs(default_seconds))))
        };
        let levels = "off, error, warn, info, debug or trace, or directives such as ringway=info";
        let log = text_setting(&config.log, variables, "RINGWAY_LOG", levels, Filter::parse)?;
        let ports = config.ports.as_ref().map(|ports| format!("{}-{}", ports.start(), ports.end()));
        let (forms, parse) = (Advertised::forms(), Advertised::parse);
        let advertised =
            text_setting(&config.advertise, variables, "RINGWAY_ADVERTISE", &forms, parse)?;
        let streams = config.streams.map(|count| count.to_string());
        let forms = format!("a number from 1 to {MAX_RAILS}");
        let streams = text_setting(&streams, variables, "RINGWAY_STREAMS", &forms, |text| {
            text.parse().ok().filter(|&count| (1..=MAX_RAILS).contains(&usize::from(count)))
        })?;
        let encryption = or_read(config.encryption.map(crate::Encryption::policy), || {
            variables.parse("RINGWAY_ENCRYPT", "auto, always or never", |text| {
                encryption::Policy::ALL
                    .into_iter()
                    .find(|one| one.name().eq_ignore_ascii_case(text))
            })
        })?;
        let dead_after = limit(config.dead_after, "RINGWAY_DEAD_AFTER", 30)?;
        if dead_after.is_some_and(|limit| limit < Duration::from_millis(100)) {
            let text = "RINGWAY_DEAD_AFTER must be at least 100ms, or none: healthy ranks can be silent for that long";
            return Err(Fault::new(FaultKind::Config, text));
        }
        Ok(Self {
            log: log.unwrap_or_default(),
            algorithm: algorithm.flatten(),
            interfaces: Policy::read(config.interfaces.as_deref(), |name| variables.text(name))?,
            transports: transports(config, variables)?,
            adapters: verbs::Filter::read(config.adapters.as_deref(), |name| variables.text(name))?,
            encryption: encryption.unwrap_or_default(),
            home: variables.home(),
            streams: streams.unwrap_or(1),
            island: island(config, variables)?,
            pins_layout: config.island.is_some() || variables.text("RINGWAY_ISLAND")?.is_some(),
            ports: text_setting(&ports, variables, "RINGWAY_PORTS", PORTS_FORMS, parse_ports)?,
            own_port: variables.parse("RINGWAY_OWN_PORT", "a port from 1 to 65535", |text| {
                text.parse().ok().filter(|&port| port != 0)
            })?,
            advertised: advertised.unwrap_or_default(),
            init_timeout: limit(config.init_timeout, "RINGWAY_INIT_TIMEOUT", 5 * 60)?,
            awaits_network: !config.never_awaits_network,
            timeout: limit(config.timeout, "RINGWAY_TIMEOUT", 30 * 60)?,
            dead_after,
        })
    }

    /// The settings that must be the same on every rank.
    pub(crate) fn agreed(&self) -> Vec<(String, String)> {
        vec![
            ("RINGWAY_ALGO".into(), self.algorithm.map_or("auto", Algorithm::name).into()),
            ("RINGWAY_ENCRYPT".into(), self.encryption.name().into()),
        ]
    }
}

/// The token. It is read apart from the rest, since a rank needs it even to report that
/// another setting is wrong.
pub(crate) fn key(config: &Config, variables: &Variables) -> Result<Key, Fault> {
    let set = config.token.clone().map(|secret| secret.0);
    Ok(Key::new(or_read(set, || variables.text("RINGWAY_TOKEN"))?.as_deref()))
}

/// The builder's rendezvous. `RINGWAY_RENDEZVOUS` is read elsewhere, when the launcher is detected.
pub(crate) fn rendezvous(config: &Config) -> Result<Option<RendezvousAddress>, Fault> {
    let none = Variables::from_pairs([]);
    let (forms, parse) = (RendezvousAddress::FORMS, RendezvousAddress::parse);
    text_setting(&config.rendezvous, &none, "RINGWAY_RENDEZVOUS", forms, parse)
}

/// The label of this host's island: the user's, or else the switches that Slurm says it is under.
fn island(config: &Config, variables: &Variables) -> Result<Option<String>, Fault> {
    let label = or_read(config.island.clone(), || variables.text("RINGWAY_ISLAND"))?;
    let slurm = |name| variables.text(name).ok().flatten();
    Ok(label.map(|label| label.trim().into()).or_else(|| {
        // A node's own name may have dots too.
        let address = slurm("SLURM_TOPOLOGY_ADDR")?;
        let pattern = slurm("SLURM_TOPOLOGY_ADDR_PATTERN").unwrap_or_else(|| address.clone());
        let switches: Vec<_> = address.split('.').take(pattern.matches('.').count()).collect();
        Some(switches.join("."))
    }))
}

fn transports(config: &Config, variables: &Variables) -> Result<Vec<Transport>, Fault> {
    let kinds = or_read(config.transports.clone(), || {
        variables.parse("RINGWAY_TRANSPORT", "a list from shm, verbs and tcp", |text| {
            let words = text.split(',').map(str::trim);
            let named = |word: &str| {
                Transport::ALL.into_iter().find(|kind| kind.to_string().eq_ignore_ascii_case(word))
            };
            words.map(named).collect()
        })
    })?;
    if kinds.as_ref().is_some_and(Vec::is_empty) {
        return Err(Fault::new(FaultKind::Config, "RINGWAY_TRANSPORT allows no kind of link"));
    }
    Ok(kinds.unwrap_or(Transport::ALL.into()))
}

/// A setting that the builder takes as the same text as the variable.
fn text_setting<T>(
    set: &Option<String>,
    variables: &Variables,
    name: &str,
    accepts: &str,
    parse: impl FnOnce(&str) -> Option<T>,
) -> Result<Option<T>, Fault> {
    let Some(value) = set else { return variables.parse(name, accepts, parse) };
    parse(value.trim()).map(Some).ok_or_else(|| {
        let value = text::printable(value, 200);
        let text =
            format!("the builder's value for {name} is \"{value}\", but it accepts {accepts}");
        Fault::new(FaultKind::Config, text)
    })
}

/// The builder's value, or else the variable's. The variable is not read if the builder has a value.
fn or_read<T>(
    set: Option<T>,
    read: impl FnOnce() -> Result<Option<T>, Fault>,
) -> Result<Option<T>, Fault> {
    set.map_or_else(read, |value| Ok(Some(value)))
}

#[test]
fn an_island_is_the_users_or_else_the_switches_above_the_node() {
    let (address, pattern) = ("SLURM_TOPOLOGY_ADDR", "SLURM_TOPOLOGY_ADDR_PATTERN");
    let cases: [(&[_], _); 5] = [
        (&[(address, "spine.leaf1.node7")], Some("spine.leaf1")),
        (
            &[(address, "spine.leaf1.node7.example"), (pattern, "switch.switch.node")],
            Some("spine.leaf1"),
        ),
        (&[(address, "node7.example"), (pattern, "node")], Some("")),
        (&[(address, "leaf1.node7"), ("RINGWAY_ISLAND", " 'rack 2' ")], Some("rack 2")),
        (&[], None),
    ];
    for (pairs, expected) in cases {
        let label = island(&Config::default(), &Variables::from_pairs(pairs.iter().copied()));
        assert_eq!(label.unwrap().as_deref(), expected);
    }
}
