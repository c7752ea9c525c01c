//! Which of a host's addresses a rank uses, and in what order.

use std::cmp::Reverse;
use std::net::{IpAddr, Ipv4Addr};

use ringway_base::{Fault, FaultKind, text};
use rustc_hash::FxHashSet;

use super::address::{Address, Class, Endpoint, MAX_ENDPOINTS, Tie, Unused, is_virtual};
use super::selector::{Dialect, Match, Selector};

const FORMS: &str = "a list of interface names (eth0, ib0:1), globs (ib*), addresses or CIDRs \
                     (10.13.0.0/16), by preference; ^ excludes";
const BUILDER: &str = "the builder's value for RINGWAY_IFNAME";
/// The most addresses that an error lists.
const MAX_LISTED: usize = 24;

/// What the user has said about interfaces.
#[derive(Clone, Debug, Default)]
pub struct Policy {
    choice: Option<Choice>,
    /// NCCL's list. It was written for another library's traffic, so it only settles ties.
    hint: Option<Selector>,
}

#[derive(Clone, Debug)]
struct Choice {
    source: &'static str,
    /// `SOURCE="text"`, fit to print.
    shown: String,
    /// Whether it is Gloo's variable, which may have been set for some other job.
    inherited: bool,
    selector: Selector,
}

/// A [`Policy`]'s outcome on one host.
#[derive(Clone, Debug)]
pub struct Selection {
    /// Every address: first those to use, best first, then the rest, each with its reason.
    pub addresses: Vec<Address>,
    /// Whether the job or the user keeps this rank on loopback.
    pub loopback_only: bool,
    /// The setting that left no address to use, if one did.
    unmet: Option<String>,
}

impl Policy {
    /// The builder's list if it has one, or else the environment's, which `variable` reads.
    pub fn read(
        set: Option<&str>,
        variable: impl Fn(&str) -> Result<Option<String>, Fault>,
    ) -> Result<Self, Fault> {
        let read = |name, dialect| {
            variable(name)?.map(|text| Choice::parse(name, &text, dialect)).transpose()
        };
        let choice = match set {
            Some(text) => Some(Choice::parse(BUILDER, text, Dialect::Ringway)?),
            None => match read("RINGWAY_IFNAME", Dialect::Ringway)? {
                None => read("GLOO_SOCKET_IFNAME", Dialect::Gloo)?,
                choice => choice,
            },
        };
        let hint = read("NCCL_SOCKET_IFNAME", Dialect::Nccl).ok().flatten();
        Ok(Self { choice, hint: hint.map(|hint| hint.selector) })
    }

    /// Decides on each of a host's `addresses`, for a job that stays on loopback or one that does not.
    pub fn select(&self, mut addresses: Vec<Address>, loopback_job: bool) -> Selection {
        let choice = self.choice.as_ref().map(|c| (c, c.selector.resolved(&addresses)));
        let selector = choice.as_ref().map(|(_, selector)| selector);
        let only_lo = selector.is_some_and(Selector::names_only_loopback);
        if let Some((_, selector)) = choice.as_ref().filter(|(choice, _)| choice.inherited) {
            revive(&mut addresses, selector);
        }
        let nics_with_better: FxHashSet<_> = (addresses.iter())
            .filter(|a| a.unused.is_none() && a.endpoint.class != Class::LinkLocal)
            .map(|address| address.endpoint.nic.clone())
            .collect();
        let mut loopback_wanted = false;
        for address in &mut addresses {
            let mut position = 0;
            if let Some((choice, selector)) = &choice {
                let matched = selector.match_address(address);
                match matched {
                    Match::Wanted(wanted) => position = wanted,
                    Match::NotNamed => address.skip(Unused::NotNamed(choice.source)),
                    Match::Excluded => address.skip(Unused::Excluded(choice.source)),
                }
                loopback_wanted |=
                    address.endpoint.ip.is_loopback() && matches!(matched, Match::Wanted(_));
            }
            address.endpoint.preference = self.preference(position, address);
        }

        // Every interface has an IPv6 link-local address, and trying each against each would be slow.
        let has_plain = used(&addresses).any(|endpoint| endpoint.class == Class::Plain);
        for address in &mut addresses {
            let Endpoint { nic, ip, class, .. } = &address.endpoint;
            let is_named = || selector.is_some_and(|selector| selector.names_link_local(address));
            if ip.is_ipv4() || *class != Class::LinkLocal || is_named() {
                continue;
            } else if nics_with_better.contains(nic) {
                address.skip(Unused::BetterOnNic);
            } else if has_plain && is_virtual(nic) {
                address.skip(Unused::ServesGuest);
            }
        }

        let nothing = used(&addresses).next().is_none();
        let lo_is_left = loopback_wanted && selector.is_some_and(Selector::names_loopback);
        let loopback_only = loopback_job || only_lo || (nothing && lo_is_left);
        let unmet = self.choice.as_ref().filter(|choice| {
            let is_harmless = loopback_job && (choice.inherited || loopback_wanted);
            nothing && !(only_lo || lo_is_left || is_harmless)
        });
        if loopback_only {
            addresses.iter_mut().for_each(|address| address.skip(Unused::LoopbackOnly));
        }
        if self.choice.as_ref().is_some_and(|choice| !choice.inherited) {
            skip_routed(&mut addresses);
        }
        sort(&mut addresses);
        limit(&mut addresses);
        tie(&mut addresses, self.choice.as_ref().is_some_and(|choice| !choice.inherited));
        addresses.sort_by_key(|address| address.unused.is_some());
        Selection { addresses, loopback_only, unmet: unmet.map(|choice| choice.shown.clone()) }
    }

    /// Whether the user has asked for an interface other than loopback, and not merely excluded some.
    pub fn names_a_network(&self) -> bool {
        self.choice.as_ref().is_some_and(|choice| choice.selector.names_a_network())
    }

    /// Whether the user has asked for loopback alone.
    pub fn names_only_loopback(&self) -> bool {
        self.choice.as_ref().is_some_and(|choice| choice.selector.names_only_loopback())
    }

    /// Whether the user's list matches an interface that may yet come up: one of `addresses` that has no carrier,
    /// or one of the `bare` ones, which have no address.
    pub fn awaits_interface(&self, addresses: &[Address], bare: &[String]) -> bool {
        let Some(Choice { selector, .. }) = &self.choice else { return false };
        let placeholder = |nic: &String| Address {
            endpoint: Endpoint::new(nic, Ipv4Addr::UNSPECIFIED.into(), 32),
            label: nic.clone(),
            fleeting: false,
            unused: Some(Unused::Down),
        };
        let all = Vec::from_iter(addresses.iter().cloned().chain(bare.iter().map(placeholder)));
        let selector = selector.resolved(&all);
        all.iter().any(|address| {
            matches!(address.unused, Some(Unused::Down | Unused::NoCarrier))
                && matches!(selector.match_address(address), Match::Wanted(_))
        })
    }

    /// The interfaces and addresses that RoCE may use, if the user has named any for ringway itself. Gloo's list
    /// does not count, because it often names an interface that is meant only for TCP.
    pub(crate) fn admitted(&self, addresses: &[Address]) -> Option<Vec<(String, IpAddr)>> {
        let selector = &self.choice.as_ref().filter(|choice| !choice.inherited)?.selector;
        let wanted =
            addresses.iter().filter(|one| matches!(selector.match_address(one), Match::Wanted(_)));
        Some(wanted.map(|one| (one.endpoint.nic.clone(), one.endpoint.ip)).collect())
    }

    /// An address's position in the user's order. It depends only on the lists, so that hosts can compare their
    /// values.
    fn preference(&self, position: usize, address: &Address) -> u8 {
        let preference = self.hint.as_ref().map_or(position, |hint| {
            let within = match hint.match_address(address) {
                Match::Wanted(position) => position,
                Match::NotNamed => hint.positions(),
                Match::Excluded => hint.positions() + 1,
            };
            position * (hint.positions() + 2) + within
        });
        preference.try_into().unwrap_or(u8::MAX)
    }
}

impl Choice {
    fn parse(source: &'static str, text: &str, dialect: Dialect) -> Result<Self, Fault> {
        let shown = format!("{source}=\"{}\"", text::printable(text, 200));
        let Some(selector) = Selector::parse(text, dialect) else {
            let fault = Fault::new(FaultKind::Config, format!("{shown} is not valid"));
            return Err(fault.note(format_args!("it accepts {FORMS}")));
        };
        Ok(Self { source, shown, inherited: dialect != Dialect::Ringway, selector })
    }
}

impl Selection {
    /// What to listen on and publish, best first.
    pub fn endpoints(&self) -> Vec<Endpoint> {
        used(&self.addresses).cloned().collect()
    }

    /// A one-line error, if the user's list leaves `host` no address to use.
    pub fn error_line(&self, host: &str) -> Option<String> {
        self.unmet.as_ref().map(|shown| format!("{shown} matches no usable address on {host}"))
    }

    /// Fails with the [`error_line`](Self::error_line), and what `host` has.
    pub fn check(&self, host: &str) -> Result<(), Fault> {
        let Some(error_line) = self.error_line(host) else { return Ok(()) };
        let mut fault = Fault::new(FaultKind::Config, error_line + ", which has:");
        for Address { endpoint, label, unused, .. } in self.addresses.iter().take(MAX_LISTED) {
            let (label, Endpoint { ip, prefix, .. }) = (text::printable(label, 64), endpoint);
            let why = unused.map(|why| why.to_string()).unwrap_or_default();
            fault = fault.note(format_args!("{label} {ip}/{prefix}: {why}"));
        }
        if self.addresses.len() > MAX_LISTED {
            fault = fault.note(format_args!("and {} more", self.addresses.len() - MAX_LISTED));
        }
        Err(fault.note(
            "where hosts name their interfaces differently, list all the names or give a CIDR; \
             `ringway interfaces` shows the choice",
        ))
    }
}

impl Address {
    /// Marks the address as unused, unless it has a reason already.
    fn skip(&mut self, why: Unused) {
        self.unused.get_or_insert(why);
    }
}

fn used(addresses: &[Address]) -> impl Iterator<Item = &Endpoint> {
    addresses.iter().filter(|address| address.unused.is_none()).map(|address| &address.endpoint)
}

/// Gloo takes only the address of the interface that it is given, and an IPv4 address stays reachable through other
/// interfaces while its own is down. So such addresses are used if the list matches nothing that works.
fn revive(addresses: &mut [Address], selector: &Selector) {
    let is_named = |address: &Address| {
        selector.names_a_network() && matches!(selector.match_address(address), Match::Wanted(_))
    };
    if addresses.iter().any(|address| address.unused.is_none() && is_named(address)) {
        return;
    }
    for address in addresses.iter_mut().filter(|one| one.endpoint.ip.is_ipv4() && is_named(one)) {
        if address.unused.take_if(|why| matches!(why, Unused::Down | Unused::NoCarrier)).is_some() {
            address.endpoint.tie = Tie::Never;
        }
    }
}

/// The packets of an address that is on no real interface may cross one that the user has excluded. So such an address
/// is then used only if there is no other.
fn skip_routed(addresses: &mut [Address]) {
    let is_tied = |endpoint: &Endpoint| endpoint.device().is_some();
    let has_excluded = (addresses.iter())
        .any(|one| is_tied(&one.endpoint) && matches!(one.unused, Some(Unused::Excluded(_))));
    if has_excluded && used(addresses).any(|one| is_tied(one) && one.class == Class::Plain) {
        let routed = addresses.iter_mut().filter(|address| !is_tied(&address.endpoint));
        routed.for_each(|address| address.skip(Unused::Routed));
    }
}

/// Decides which sockets are tied. With `is_confined`, the data must keep off the interfaces that are not used.
fn tie(addresses: &mut [Address], is_confined: bool) {
    let all = addresses.iter().map(|address| &address.endpoint);
    let crossed = FxHashSet::from_iter(all.filter_map(Endpoint::device));
    let has_unused = crossed.iter().any(|nic| used(addresses).all(|one| one.nic != *nic));
    let tie = match (is_confined, crossed.len()) {
        (true, _) if has_unused => Tie::Required,
        (false, 1) => Tie::Never,
        _ => return,
    };
    for Address { endpoint, .. } in addresses {
        if endpoint.may_untie() {
            endpoint.tie = tie;
        }
    }
}

fn sort(addresses: &mut [Address]) {
    addresses.sort_by_key(|Address { endpoint, label, fleeting, unused }| {
        let Endpoint { preference, class, is_tunnel, mbps, ip, .. } = *endpoint;
        let order =
            (class, is_tunnel, Reverse(mbps), ip.is_ipv6(), *fleeting, *label != endpoint.nic);
        (unused.is_some(), unused.is_none().then_some(preference), ip.is_loopback(), order)
    });
}

/// Keeps at most [`MAX_ENDPOINTS`] of the sorted `addresses`. Every interface's first address of each family is
/// kept before any second one, so that an interface with many addresses cannot displace the only one that works.
fn limit(addresses: &mut [Address]) {
    let (mut seen, mut families) = (FxHashSet::default(), FxHashSet::default());
    let mut queue = Vec::new();
    for (index, address) in addresses.iter_mut().enumerate().filter(|(_, a)| a.unused.is_none()) {
        let Endpoint { nic, ip, class, .. } = address.endpoint.clone();
        if seen.insert((nic.clone(), ip)) {
            let first = class == Class::Plain && families.insert((nic, ip.is_ipv6()));
            queue.push((!first, index));
        } else {
            address.skip(Unused::Repeated);
        }
    }
    queue.sort_unstable();
    queue.iter().skip(MAX_ENDPOINTS).for_each(|&(_, index)| addresses[index].skip(Unused::TooMany));
}
