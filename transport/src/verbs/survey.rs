//! Asking this host for its RDMA ports.

use std::fmt;
use std::io::ErrorKind;
use std::net::Ipv6Addr;
use std::path::{Path, PathBuf};

use bincode::{Decode, Encode};
use ringway_base::text;

use super::abi;
use super::device::{self, Device};
use super::filter::Filter;
use super::library::library;
use super::port::{Gid, Layer, Port};
use super::route::End;
use crate::interface::{self, Policy};

const CLASS: &str = "/sys/class/infiniband";
const MAX_PORTS_OF_A_DEVICE: u8 = 8;

/// Why a rank cannot use verbs, in a form that can be sent to other ranks.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Encode, Decode)]
#[allow(missing_docs, reason = "`Display` says what each means")]
pub enum Unavailable {
    #[default]
    Device,
    Library,
    Driver,
    Port,
    LockedMemory,
    NotAllowed,
    LoopbackJob,
    Encrypted,
}

impl fmt::Display for Unavailable {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Device => "there is no RDMA device",
            Self::Library => "libibverbs cannot be loaded",
            Self::Driver => {
                "libibverbs finds no device: it lacks their provider, or /dev/infiniband"
            }
            Self::Port => "no RDMA port can be used",
            Self::LockedMemory => "`ulimit -l` is too low",
            Self::NotAllowed => "RINGWAY_TRANSPORT leaves verbs out",
            Self::LoopbackJob => "the job stays on loopback",
            Self::Encrypted => "RINGWAY_ENCRYPT=always rules verbs out",
        })
    }
}

/// Lists every port, used or not. If there is none, the error has the reason's kind and its full text.
pub fn survey(filter: &Filter, interfaces: &Policy) -> Result<Vec<Port>, (Unavailable, String)> {
    let lack = |lack: Unavailable| (lack, lack.to_string());
    // The library is not even loaded on the many hosts where it would find nothing.
    if !std::fs::read_dir(CLASS).is_ok_and(|mut devices| devices.next().is_some()) {
        return Err(lack(Unavailable::Device));
    }
    let library = library().map_err(|why| {
        (Unavailable::Library, format!("{}: {}", Unavailable::Library, text::printable(why, 200)))
    })?;
    let admitted = interfaces.admitted(&interface::discover().unwrap_or_default());
    let mut ports = Vec::new();
    for listing in device::list(library) {
        let name = text::printable(&listing.name, 64);
        let device = match Device::open(library, &listing.name) {
            Ok(device) => device,
            Err(error) => {
                let (state, unused) =
                    ("-".into(), Some(format!("cannot open the device: {error}")));
                ports.push(Port { device: name, number: 1, state, unused, ..Port::default() });
                continue;
            }
        };
        for mut port in (1..=MAX_PORTS_OF_A_DEVICE).map_while(|n| describe(&device, &name, n)) {
            if !listing.is_ib_transport {
                port.skip("it is neither InfiniBand nor RoCE");
            }
            filter.apply(&mut port, admitted.as_deref());
            ports.push(port);
        }
    }
    if ports.is_empty() { Err(lack(Unavailable::Driver)) } else { Ok(ports) }
}

fn describe(device: &Device, name: &str, number: u8) -> Option<Port> {
    let port = device.port(number)?;
    let folder = Path::new(CLASS).join(format!("{name}/ports/{number}"));
    let read =
        |file: &str| Some(std::fs::read_to_string(folder.join(file)).ok()?.trim().to_owned());
    let layer = match port.link_layer {
        abi::LINK_LAYER_ETHERNET => Layer::Ethernet,
        _ => Layer::InfiniBand { lid: port.lid, needs_gid: port.flags & abi::GRH_REQUIRED != 0 },
    };
    let gid = |index| {
        Some(Gid {
            index,
            address: Ipv6Addr::from(device.gid(number, index)?),
            v2: read(&format!("gid_attrs/types/{index}")).is_some_and(|kind| kind == "RoCE v2"),
            nic: read(&format!("gid_attrs/ndevs/{index}")).map(|nic| text::printable(&nic, 32)),
            allowed: true,
        })
    };
    let indexes = (0..=u8::MAX).take(port.gid_tbl_len.try_into().unwrap_or(0));
    // `100 Gb/sec (4X EDR)`
    let gbps = read("rate").and_then(|rate| rate.split(' ').next()?.parse::<f32>().ok());
    let (state, unused) = match port.state {
        abi::PORT_ACTIVE.. => ("active", None),
        ..=abi::PORT_DOWN => ("down", Some("the port is down")),
        _ => ("starting", Some("no subnet manager has brought the port up")),
    };
    Some(Port {
        device: name.into(),
        number,
        state: state.into(),
        layer,
        mbps: gbps.map_or(0, |gbps| (gbps * 1000.0) as u32),
        mtu: 128 << port.active_mtu.clamp(abi::MTU_256, abi::MTU_4096),
        gids: indexes.filter_map(gid).collect(),
        preference: 0,
        unused: unused.map(String::from),
    })
}

/// The `carrier` file of the interface under a RoCE port. When the interface goes down, transfers can fail before
/// the port's state changes, but the carrier changes first.
pub(super) struct Carrier(PathBuf);

impl Carrier {
    pub(super) fn under(End { device, port, gid_index, .. }: &End) -> Option<Self> {
        let nic = format!("{CLASS}/{device}/ports/{port}/gid_attrs/ndevs/{gid_index}");
        let nic = std::fs::read_to_string(nic).ok()?;
        Some(Self(format!("/sys/class/net/{}/carrier", nic.trim()).into()))
            .filter(|it| !it.is_lost())
    }

    /// Whether the carrier is off. Reading the file fails if the interface is down or gone.
    pub(super) fn is_lost(&self) -> bool {
        match std::fs::read(&self.0) {
            Ok(state) => state.starts_with(b"0"),
            Err(error) => matches!(error.kind(), ErrorKind::InvalidInput | ErrorKind::NotFound),
        }
    }
}
