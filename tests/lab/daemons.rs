//! Python programs that stand in for parts of a network. Each ends when it is dropped, or when this process does.

use std::fs::File;
use std::io::Read;
use std::path::Path;
use std::process::{Child, Stdio};
use std::time::Duration;

use super::{Host, Lab, skip};
use crate::common::job;

const DELAY_HOST: &str = "delay-line";
/// The mark on a sidecar's own packets, and its ports for what leaves the pod and for what enters it.
const SIDECAR_MARK: u16 = 1337;
const SIDECAR_PORTS: [u16; 2] = [15001, 15006];

/// A program on a host. Without Python, starting one says so and gives none, or fails if `CI` is set.
pub struct Daemon(Option<Child>);

/// A long path between two switches. Many kernels lack netem, so a program holds the frames back.
pub struct DelayLine;

impl DelayLine {
    /// The host that the program runs on. It belongs in the cluster's description.
    pub fn between(one_switch: &str, other_switch: &str) -> Host {
        let host = Host::new(DELAY_HOST).nic("eth0", one_switch, "").nic("eth1", other_switch, "");
        host.ipv4_only()
    }

    /// Joins the switches.
    pub fn start(lab: &Lab, round_trip: Duration) -> Option<Daemon> {
        let delay = (round_trip / 2).as_secs_f64().to_string();
        Daemon::start(lab, DELAY_HOST, include_str!("delay_line.py"), &[&delay])
    }
}

impl Daemon {
    /// Gives `host` the tunnel `tun0` with the address `cidr`, whose packets go to the address `peer` by UDP. The two
    /// ends of a tunnel add 2 ms to a round trip.
    pub fn vpn(lab: &Lab, host: &str, cidr: &str, peer: &str) -> Option<Self> {
        if !job::in_a_rank() && File::options().write(true).open("/dev/net/tun").is_err() {
            skip("a VPN takes /dev/net/tun");
            return None;
        }
        let daemon = Self::start(lab, host, include_str!("vpn.py"), &[peer, "0.001"])?;
        lab.shell(host, &format!("ip address add {cidr} dev tun0; ip link set tun0 mtu 1420 up"));
        Some(daemon)
    }

    /// Redirects the TCP connections that enter and leave `host` to a proxy there, as a service mesh does. The proxy
    /// accepts first, and dials afterwards. It dials the pod itself from 127.0.0.6, as Istio does.
    pub fn sidecar(lab: &Lab, host: &str) -> Option<Self> {
        let [out, inward] = SIDECAR_PORTS;
        let args = [SIDECAR_MARK, out, inward].map(|number| number.to_string());
        let daemon =
            Self::start(lab, host, include_str!("sidecar.py"), &args.each_ref().map(|arg| &**arg))?;
        let rules = format!(
            "table ip mesh {{
               chain out {{ type nat hook output priority -100; oifname != lo meta mark != {SIDECAR_MARK} \
                            meta l4proto tcp redirect to {out}; }}
               chain in {{ type nat hook prerouting priority -100; meta l4proto tcp redirect to {inward}; }}
             }}"
        );
        lab.shell(host, &format!("echo '{rules}' | nft -f -"));
        Some(daemon)
    }

    /// Writes all frames that cross `host` to `file`.
    pub fn capture(lab: &Lab, host: &str, file: &Path) -> Option<Self> {
        Self::start(lab, host, include_str!("capture.py"), &[&file.to_string_lossy()])
    }

    /// Makes a router flip, replay or drop a TLS record of every busy connection, and list what it has done in `log`.
    pub fn tamper(lab: &Lab, router: &str, log: &Path) -> Option<Self> {
        let port = SIDECAR_PORTS[0].to_string();
        let daemon =
            Self::start(lab, router, include_str!("tamper.py"), &[&port, &log.to_string_lossy()])?;
        let chain = format!(
            "chain in {{ type nat hook prerouting priority -100; meta l4proto tcp redirect to {port}; }}"
        );
        lab.shell(router, &format!("echo 'table ip tamper {{ {chain}\n }}' | nft -f -"));
        Some(daemon)
    }

    /// Has `host` connect to `target` as fast as it can. Each connection sends `bytes`, and nothing more.
    pub fn flood(lab: &Lab, host: &str, target: &str, bytes: &[u8]) -> Option<Self> {
        let hex = String::from_iter(bytes.iter().map(|byte| format!("{byte:02x}")));
        Self::start(lab, host, include_str!("flood.py"), &[target, &hex])
    }

    /// Runs a program that prints a line when it is ready, and ends with its input.
    fn start(lab: &Lab, host: &str, program: &str, args: &[&str]) -> Option<Self> {
        if job::in_a_rank() {
            return Some(Self(None));
        }
        if lab.shell(host, "command -v python3 || true").is_empty() {
            skip("this cluster takes python3");
            return None;
        }
        let mut python = lab.command(host, "python3");
        python.args(["-c", program]).args(args);
        let mut child = python.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        let mut output = child.stdout.take().unwrap();
        let daemon = Self(Some(child));
        output.read_exact(&mut [0]).expect("the program starts");
        Some(daemon)
    }
}

impl Drop for Daemon {
    fn drop(&mut self) {
        if let Some(child) = &mut self.0 {
            let _ = child.kill();
            let _ = child.wait();
        }
    }
}
