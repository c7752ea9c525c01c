//! The description of a host. A router is a host that forwards.

/// A host. At first it has only `lo`, and no name resolves on it but `localhost`.
#[derive(Clone, Default)]
pub struct Host {
    pub(super) name: String,
    pub(super) nics: Vec<Nic>,
    /// Lines for `ip -batch`.
    pub(super) ip: Vec<String>,
    /// Lines for `nft -f`.
    pub(super) nft: Vec<String>,
    pub(super) sysctls: Vec<(String, String)>,
    /// Lines of `/etc/hosts`.
    pub(super) names: Vec<String>,
    pub(super) resolver: Option<String>,
}

#[derive(Clone, Default)]
pub(super) struct Nic {
    pub name: String,
    pub switch: String,
    pub addresses: Vec<String>,
    pub mtu: u32,
    pub port_mtu: Option<u32>,
    pub reported_mbps: Option<u32>,
    /// Out of the host, and into it.
    pub rates_mbps: Option<[u32; 2]>,
}

impl Host {
    pub fn new(name: impl Into<String>) -> Self {
        Self { name: name.into(), ..Self::default() }
    }

    /// Adds an interface, plugged into `switch`, which exists once it is named. `addresses` are CIDRs of
    /// either family, apart by spaces. Like a real interface, it has an IPv6 link-local address as well.
    pub fn nic(mut self, name: &str, switch: &str, addresses: impl AsRef<str>) -> Self {
        let addresses = addresses.as_ref().split_whitespace().map(Into::into).collect();
        let (name, switch) = (name.into(), switch.into());
        self.nics.push(Nic { name, switch, addresses, mtu: 1500, ..Nic::default() });
        self
    }

    /// Adds an interface that has a carrier, but leads nowhere.
    pub fn dead_end(self, name: &str, addresses: impl AsRef<str>) -> Self {
        let switch = format!("{name} of {}", self.name);
        self.nic(name, &switch, addresses)
    }

    /// The MTU of the last interface, and of its switch port. It is 1500 otherwise.
    pub fn mtu(self, bytes: u32) -> Self {
        self.last_nic(|nic| nic.mtu = bytes)
    }

    /// The MTU of the last interface's switch port, which drops larger frames without a word.
    pub fn port_mtu(self, bytes: u32) -> Self {
        self.last_nic(|nic| nic.port_mtu = Some(bytes))
    }

    /// The speed that the last interface reports, which limits nothing. It is 10,000 otherwise.
    pub fn speed(self, mbps: u32) -> Self {
        self.last_nic(|nic| nic.reported_mbps = Some(mbps))
    }

    /// What the last interface really carries, each way.
    pub fn rate(self, mbps: u32) -> Self {
        self.rates(mbps, mbps)
    }

    /// The same, for an interface that is slower in one direction.
    pub fn rates(self, send_mbps: u32, receive_mbps: u32) -> Self {
        self.last_nic(|nic| nic.rates_mbps = Some([send_mbps, receive_mbps]))
    }

    /// Makes the last interface send each TCP segment as a packet of its own, and not in batches.
    pub fn no_offload(self) -> Self {
        let nic = self.nics.last().expect("an interface comes before its properties");
        let command = format!("link set {} gso_max_segs 1", nic.name);
        self.ip(command)
    }

    /// Removes its IPv6 addresses, the link-local ones included.
    pub fn ipv4_only(self) -> Self {
        self.sysctl("net.ipv6.conf.all.disable_ipv6", 1)
    }

    /// Adds a route, in the words of `ip route add`: `default via 10.0.0.1`.
    pub fn route(self, route: impl AsRef<str>) -> Self {
        self.ip(format!("route add {}", route.as_ref()))
    }

    /// Runs any `ip` command, once the interfaces are up.
    pub fn ip(mut self, command: impl Into<String>) -> Self {
        self.ip.push(command.into());
        self
    }

    /// Sets a kernel parameter: `net.ipv4.conf.all.rp_filter`.
    pub fn sysctl(mut self, name: &str, value: impl ToString) -> Self {
        self.sysctls.push((name.replace('.', "/"), value.to_string()));
        self
    }

    /// Adds a line to `/etc/hosts`.
    pub fn resolves(mut self, name: impl AsRef<str>, address: impl AsRef<str>) -> Self {
        self.names.push(format!("{} {}", address.as_ref(), name.as_ref()));
        self
    }

    /// Its DNS server. Without one, queries go to its own loopback and are refused.
    pub fn resolver(mut self, address: &str) -> Self {
        self.resolver = Some(address.into());
        self
    }

    /// Makes it forward packets between its interfaces.
    pub fn router(self) -> Self {
        self.sysctl("net.ipv4.ip_forward", 1).sysctl("net.ipv6.conf.all.forwarding", 1)
    }

    /// Appends an nft rule at `hook`: `input`, `forward` or `output`.
    pub fn filter(self, hook: &str, rule: impl AsRef<str>) -> Self {
        self.rule("filter", hook, rule.as_ref())
    }

    /// Makes it a router that gives what leaves through `nic` that interface's address.
    pub fn masquerade(self, nic: &str) -> Self {
        self.router().rule("nat", "postrouting", &format!("oifname {nic} masquerade"))
    }

    /// Sends connections that come in through `nic` for `port` on to an IPv4 `ADDRESS:PORT`.
    pub fn forward_port(self, nic: &str, port: u16, target: &str) -> Self {
        let rule = format!("iifname {nic} tcp dport {port} dnat ip to {target}");
        self.rule("nat", "prerouting", &rule)
    }

    fn rule(mut self, kind: &str, hook: &str, rule: &str) -> Self {
        self.nft.extend([
            "add table inet lab".into(),
            format!("add chain inet lab at_{hook} {{ type {kind} hook {hook} priority 0; }}"),
            format!("add rule inet lab at_{hook} {rule}"),
        ]);
        self
    }

    fn last_nic(mut self, change: impl FnOnce(&mut Nic)) -> Self {
        change(self.nics.last_mut().expect("an interface comes before its properties"));
        self
    }
}
