//! From a description to the shell scripts that build it: one for the switches, and one a host.

use std::collections::BTreeSet;

use super::host::{Host, Nic};

/// A cable between two switches.
pub struct Uplink {
    pub switches: [&'static str; 2],
    /// What it carries, each way.
    pub rate_mbps: u32,
}

/// A port of a switch, and the interface that is plugged into it.
pub struct Port {
    pub name: String,
    pub bridge: String,
    pub host: String,
    pub nic: String,
    /// The interface's addresses, without their prefix lengths.
    pub addresses: Vec<String>,
}

pub struct Wiring<'a> {
    hosts: &'a [Host],
    uplinks: &'a [Uplink],
    plugs: Vec<Plug<'a>>,
    switches: BTreeSet<&'a str>,
}

/// An interface, numbered within the cluster.
struct Plug<'a> {
    number: usize,
    host: usize,
    nic: &'a Nic,
}

/// Where a host's own files are made. A second mount then hides them and leaves it empty.
const SCRATCH: &str = "/dev/shm";
const MAX_NICS_WITH_ARP: usize = 8;

impl<'a> Wiring<'a> {
    pub fn new(hosts: &'a [Host], uplinks: &'a [Uplink]) -> Self {
        let nics = (0..).zip(hosts).flat_map(|(at, host)| host.nics.iter().map(move |c| (at, c)));
        let plugs: Vec<_> =
            (1..).zip(nics).map(|(number, (host, nic))| Plug { number, host, nic }).collect();
        let switches = plugs.iter().map(|plug| plug.nic.switch.as_str());
        let switches = switches.chain(uplinks.iter().flat_map(|uplink| uplink.switches)).collect();
        Self { hosts, uplinks, plugs, switches }
    }

    pub fn ports(&self) -> Vec<Port> {
        let port = |plug: &Plug<'_>| Port {
            name: format!("port{}", plug.number),
            bridge: self.bridge(&plug.nic.switch),
            host: self.hosts[plug.host].name.clone(),
            nic: plug.nic.name.clone(),
            addresses: plug.cidrs().map(|cidr| cidr.split('/').next().unwrap().into()).collect(),
        };
        self.plugs.iter().map(port).collect()
    }

    /// Makes the switches and cables, and hands each interface to the process `pid` gives for its host.
    pub fn switches_script(&self, pid: impl Fn(usize) -> u32) -> String {
        let (mut ip, mut tc) = (Vec::new(), Vec::new());
        for switch in &self.switches {
            ip.push(format!("link add {} up type bridge mcast_snooping 0", self.bridge(switch)));
        }
        for plug @ Plug { number, host, nic } in &self.plugs {
            // The kernel may delay a change of carrier by a second if both ends have the same index.
            let index = 10_000 + number;
            let (port_mtu, bridge) = (nic.port_mtu.unwrap_or(nic.mtu), self.bridge(&nic.switch));
            // A batch of segments would cross any MTU in one piece.
            let narrow = self.on_switch(&nic.switch).any(|plug| plug.nic.port_mtu.is_some());
            let offload = if narrow { "gso_max_segs 1" } else { "" };
            ip.push(format!(
                "link add port{number} index {index} mtu {port_mtu} master {bridge} up type veth \
                 peer name {} address {} mtu {} {offload} netns {}",
                nic.name,
                plug.mac(),
                nic.mtu,
                pid(*host)
            ));
            tc.extend(nic.rates_mbps.map(|[_, mbps]| shape(&format!("port{number}"), mbps)));
        }
        for (number, Uplink { switches, rate_mbps }) in self.uplinks.iter().enumerate() {
            ip.push(format!("link add uplink{number}a type veth peer name uplink{number}b"));
            for (end, switch) in ["a", "b"].iter().zip(switches) {
                let port = format!("uplink{number}{end}");
                ip.push(format!("link set {port} master {} up", self.bridge(switch)));
                tc.push(shape(&port, *rate_mbps));
            }
        }
        let quiet = sysctl("net/ipv6/conf/default/disable_ipv6", "1");
        [quiet, feed("ip -batch -", &ip), feed("tc -batch -", &tc)].concat()
    }

    /// Gives a host its name, its files, its addresses and its rules.
    pub fn host_script(&self, index: usize) -> String {
        let host = &self.hosts[index];
        let (mut ip, mut tc) = (vec!["link set lo up".to_owned()], Vec::new());
        for plug @ Plug { nic, .. } in self.plugs.iter().filter(|plug| plug.host == index) {
            let name = &nic.name;
            // The kernel's own link-local address would appear some time after the host is ready.
            ip.push(format!("link set {name} addrgenmode none"));
            ip.push(format!("link set {name} up"));
            for address in plug.cidrs() {
                let at_once = if address.contains(':') { "nodad" } else { "" };
                ip.push(format!("address add {address} dev {name} {at_once}"));
            }
            ip.extend(self.neighbours(plug));
            tc.extend(nic.rates_mbps.map(|[mbps, _]| shape(name, mbps)));
        }
        ip.extend_from_slice(&host.ip);
        // A new namespace inherits these from the machine.
        let defaults = "for f in /proc/sys/net/ipv4/conf/*/rp_filter /proc/sys/net/ipv4/ip_forward\n\
                        do echo 0 >$f; done\n";
        let mut script = vec![files(host), defaults.into(), feed("ip -batch -", &ip)];
        script.extend([feed("tc -batch -", &tc), feed("nft -f -", &host.nft)]);
        script.extend(host.sysctls.iter().map(|(name, value)| sysctl(name, value)));
        script.concat()
    }

    /// All namespaces share one ARP table, of 1,024 entries by default. Permanent entries do not count against that
    /// limit, so hosts on a large switch get permanent entries, and hosts on a small one use real ARP.
    fn neighbours(&self, plug: &Plug<'_>) -> Vec<String> {
        if self.on_switch(&plug.nic.switch).count() <= MAX_NICS_WITH_ARP {
            return Vec::new();
        }
        let mut entries = Vec::new();
        for other in self.on_switch(&plug.nic.switch).filter(|other| other.host != plug.host) {
            let addresses = other.nic.addresses.iter().filter_map(|cidr| cidr.split('/').next());
            let (mac, nic) = (other.mac(), &plug.nic.name);
            entries
                .extend(addresses.map(|ip| format!("neigh replace {ip} lladdr {mac} dev {nic}")));
        }
        entries
    }

    fn on_switch(&self, switch: &str) -> impl Iterator<Item = &Plug<'a>> {
        self.plugs.iter().filter(move |plug| plug.nic.switch == switch)
    }

    fn bridge(&self, switch: &str) -> String {
        format!("switch{}", self.switches.iter().position(|&name| name == switch).unwrap())
    }
}

impl Plug<'_> {
    /// The addresses that the interface was given, and its link-local one.
    fn cidrs(&self) -> impl Iterator<Item = String> {
        self.nic.addresses.iter().cloned().chain([format!("fe80::{:x}/64", self.number)])
    }

    fn mac(&self) -> String {
        format!("02:00:00:00:{:02x}:{:02x}", self.number >> 8, self.number & 0xff)
    }
}

/// The part of a host's script that separates its name and files from the machine's.
fn files(host: &Host) -> String {
    let names = [&["127.0.0.1 localhost".into(), "::1 localhost".into()], &host.names[..]].concat();
    let resolver = host.resolver.as_deref().unwrap_or("127.0.0.1");
    let mut files = vec![
        ("/etc/hosts".to_owned(), names.join("\n")),
        ("/etc/resolv.conf".into(), format!("nameserver {resolver}")),
        // Other sources, and nscd below, ask a daemon of the machine's through a Unix socket.
        ("/etc/nsswitch.conf".into(), "hosts: files dns".into()),
    ];
    for Nic { name, reported_mbps, .. } in &host.nics {
        files
            .extend(reported_mbps.map(|n| (format!("/sys/class/net/{name}/speed"), n.to_string())));
    }
    let mut lines = vec![
        format!("hostname {}", host.name),
        "[ ! -d /run/nscd ] || mount -n -t tmpfs none /run/nscd".into(),
        "mount -n -t sysfs none /sys".into(),
        format!("mount -n -t tmpfs none {SCRATCH}"),
    ];
    for (number, (path, text)) in files.iter().enumerate() {
        lines.push(format!("echo '{text}' >{SCRATCH}/{number}"));
        lines.push(format!("mount -n --bind {SCRATCH}/{number} {path}"));
    }
    lines.push(format!("mount -n -t tmpfs none {SCRATCH}\n"));
    lines.join("\n")
}

fn shape(device: &str, mbps: u32) -> String {
    format!("qdisc add dev {device} root tbf rate {mbps}mbit burst 256kb latency 100ms")
}

fn sysctl(path: &str, value: &str) -> String {
    format!("echo {value} >/proc/sys/{path}\n")
}

/// Runs `command` with `lines` as its input, if there are any.
fn feed(command: &str, lines: &[String]) -> String {
    match lines {
        [] => String::new(),
        _ => format!("{command} <<'END'\n{}\nEND\n", lines.join("\n")),
    }
}
