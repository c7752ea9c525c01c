//! A rank's listening port: one number, with a listener for each address.
//!
//! A connection can be tied to an interface only before its first packet. Each listener is therefore tied to its own
//! interface, and the connections that it accepts stay there whatever the routing table prefers. Where the address
//! may be used untied, a second listener takes the connections that arrive through another interface.

use std::net::{Ipv4Addr, SocketAddr};
use std::ops::RangeInclusive;
use std::time::Duration;
use std::{io, process, thread};

use nix::libc;
use ringway_base::{Fault, FaultKind, os};
use ringway_transport::interface::{Class, Endpoint};
use ringway_transport::socket::Bound;

/// How many ports the kernel may offer before we give up finding one that is free on every address.
const MAX_TRIES: usize = 64;
/// How often the ports are tried. If two ranks call `listen` for one port at the same moment, Linux can refuse both.
const PASSES: u32 = 4;

/// The listeners, not yet accepting.
#[derive(Debug)]
pub struct Port {
    /// The port number.
    pub number: u16,
    /// The addresses that it listens on, apart from loopback.
    pub endpoints: Vec<Endpoint>,
    pub(crate) listeners: Vec<Bound>,
}

impl Port {
    /// Listens on loopback and on `endpoints`, at a port from `range` other than `avoid`. It tries `preferred` first, if `range` allows it.
    /// An endpoint is left out if its address or interface has disappeared since it was discovered.
    pub fn open(
        endpoints: &[Endpoint],
        range: Option<RangeInclusive<u16>>,
        avoid: Option<u16>,
        preferred: Option<u16>,
    ) -> Result<Self, Fault> {
        let numbers: Vec<u16> = range.clone().map_or(vec![0; MAX_TRIES], Iterator::collect);
        let preferred =
            preferred.filter(|port| range.as_ref().is_none_or(|all| all.contains(port)));
        let mut privileged = false;
        for pass in 0..PASSES {
            // Each rank pauses for another time, so that two which have collided do not do so again.
            thread::sleep(Duration::from_millis((pass * (1 + process::id() % 16)).into()));
            for &number in preferred.iter().chain(&numbers) {
                match Self::open_at(endpoints, number, avoid) {
                    Err(error) if error.kind() == io::ErrorKind::AddrInUse => {}
                    Err(error)
                        if number != 0 && error.kind() == io::ErrorKind::PermissionDenied =>
                    {
                        privileged = true;
                    }
                    outcome => return outcome.map_err(|error| os::refused("listen", &error)),
                }
            }
        }
        let host = os::host_name();
        let error =
            io::Error::from_raw_os_error(if privileged { libc::EACCES } else { libc::EADDRINUSE });
        let fault = match range {
            None => Fault::new(FaultKind::System, format!("no port is free on {host}")),
            Some(range) => {
                let text = match (range.start(), range.end()) {
                    (first, last) if privileged => {
                        format!("no port in {first}-{last} is both free and permitted on {host}")
                    }
                    (first, last) if first == last => format!("port {first} is in use on {host}"),
                    (first, last) => format!("ports {first}-{last} are all in use on {host}"),
                };
                let mut fault = Fault::new(FaultKind::System, text)
                    .note("RINGWAY_PORTS needs one port for each rank of a host");
                if let Some(port) = avoid.filter(|port| range.contains(port)) {
                    fault = fault.note(format_args!("{port} is kept for the rendezvous"));
                }
                if privileged {
                    fault = fault.note("ports below 1024 usually take a privilege");
                }
                fault
            }
        };
        Err(fault.caused_by(&error))
    }

    /// Listens at the port `number` on those of `endpoints` that are not among the ones that are `open` there. The result
    /// has only the new listeners. An address at which the number is taken is left out.
    pub fn extend(number: u16, open: &[Endpoint], endpoints: &[Endpoint]) -> Self {
        let mut port = Self { number, endpoints: Vec::new(), listeners: Vec::new() };
        for endpoint in endpoints {
            if let Some(known) =
                open.iter().find(|known| (known.ip, &known.nic) == (endpoint.ip, &endpoint.nic))
            {
                port.endpoints.push(known.clone());
            } else if let Ok(bound) =
                Bound::new(SocketAddr::new(endpoint.ip, number), endpoint.device())
            {
                let twin =
                    endpoint.may_untie().then(|| bound.untied_twin().ok().flatten()).flatten();
                port.listeners.extend([bound].into_iter().chain(twin));
                port.endpoints.push(endpoint.clone());
            }
        }
        port
    }

    /// Whether it has any listener.
    pub fn has_listeners(&self) -> bool {
        !self.listeners.is_empty()
    }

    fn open_at(endpoints: &[Endpoint], number: u16, avoid: Option<u16>) -> io::Result<Self> {
        let mut port = Self { number, endpoints: Vec::new(), listeners: Vec::new() };
        let mut tied = Vec::new();
        // Loopback goes first, so that ranks that race for one number cannot each get a part of it.
        for endpoint in std::iter::once(None).chain(endpoints.iter().map(Some)) {
            if avoid == Some(port.number) {
                break;
            }
            let ip = endpoint.map_or(Ipv4Addr::LOCALHOST.into(), |endpoint| endpoint.ip);
            match Bound::new(SocketAddr::new(ip, port.number), endpoint.and_then(Endpoint::device))
            {
                Err(error) if port.can_do_without(endpoint, &error) => {}
                bound => {
                    let bound = bound?;
                    port.number = bound.port()?;
                    tied.extend(
                        endpoint.filter(|one| one.may_untie()).map(|_| port.listeners.len()),
                    );
                    port.listeners.push(bound);
                    port.endpoints.extend(endpoint.cloned());
                }
            }
        }
        if avoid == Some(port.number) {
            return Err(io::ErrorKind::AddrInUse.into());
        }
        if port.listeners.is_empty() {
            return Err(io::Error::other("no interface is up, not even loopback"));
        }
        for index in tied {
            // An address that several interfaces have gets only one.
            port.listeners.extend(port.listeners[index].untied_twin().ok().flatten());
        }
        Ok(port)
    }

    /// Whether `error` concerns just this address, so that another port number would do no better.
    fn can_do_without(&self, endpoint: Option<&Endpoint>, error: &io::Error) -> bool {
        match error.raw_os_error() {
            Some(libc::EADDRNOTAVAIL | libc::ENODEV) => true,
            // A link-local address needs its interface, and before Linux 5.7 only root may name one.
            Some(libc::EINVAL) => endpoint.is_some_and(|e| e.class == Class::LinkLocal),
            // Our own listener is in the way: routed hosts have one address on `lo` and on interfaces.
            Some(libc::EADDRINUSE) => endpoint
                .is_some_and(|endpoint| self.endpoints.iter().any(|ours| ours.ip == endpoint.ip)),
            _ => false,
        }
    }
}

#[cfg(test)]
mod tests {
    use ringway_transport::interface::Tie;

    use super::*;

    fn endpoint(nic: &str, ip: [u8; 4]) -> Endpoint {
        let tie = if nic == "lo" { Tie::Never } else { Tie::Preferred };
        Endpoint { tie, ..Endpoint::new(nic, ip.into(), 8) }
    }

    #[test]
    fn a_nic_that_has_gone_and_an_address_held_twice_are_left_out() {
        let kept = endpoint("lo", [127, 0, 0, 2]);
        let endpoints = [endpoint("unplugged0", [127, 0, 0, 3]), kept.clone(), kept.clone()];
        assert_eq!(Port::open(&endpoints, None, None, None).unwrap().endpoints, [kept]);
    }

    #[test]
    fn a_full_range_names_the_setting() {
        let first = Port::open(&[], None, None, None).unwrap();
        let range = Some(first.number..=first.number);
        let fault = Port::open(&[], range.clone(), None, None).unwrap_err();
        assert!(fault.text.starts_with(&format!("port {} is in use", first.number)), "{fault}");
        assert!(fault.text.contains("RINGWAY_PORTS"), "{fault}");
        let fault = Port::open(&[], range, Some(first.number), None).unwrap_err();
        assert!(fault.text.contains("kept for the rendezvous"), "{fault}");
    }
}
