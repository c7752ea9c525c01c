//! Asking this host for its RDMA ports.

use std::io::ErrorKind;
use std::net::Ipv6Addr;
use std::path::{Path, PathBuf};

use ringway_base::text;

use super::adapters::Lack;
use super::device::{self, Device};
use super::library::library;
use super::port::{Gid, Layer, Port};
use super::route::End;
use super::{Filter, abi};
use crate::interface::{self, Policy};

const CLASS: &str = "/sys/class/infiniband";
const MAX_PORTS_OF_A_DEVICE: u8 = 8;

/// Every port, used or not; or why there is none, in short and in full.
pub fn survey(filter: &Filter, interfaces: &Policy) -> Result<Vec<Port>, (Lack, String)> {
    let lack = |lack: Lack| (lack, lack.to_string());
    // The library is not even loaded on the many hosts where it would find nothing.
    if !std::fs::read_dir(CLASS).is_ok_and(|mut devices| devices.next().is_some()) {
        return Err(lack(Lack::Device));
    }
    let library = library().map_err(|why| {
        (Lack::Library, format!("{}: {}", Lack::Library, text::printable(why, 200)))
    })?;
    let admitted = interfaces.admitted(&interface::discover().unwrap_or_default());
    let mut ports = Vec::new();
    for listing in device::list(library) {
        let name = text::printable(&listing.name, 64);
        match Device::open(library, &listing.name) {
            Ok(device) => {
                for mut port in
                    (1..=MAX_PORTS_OF_A_DEVICE).map_while(|n| describe(&device, &name, n))
                {
                    if !listing.speaks_ib {
                        port.skip("it is neither InfiniBand nor RoCE");
                    }
                    filter.apply(&mut port, admitted.as_deref());
                    ports.push(port);
                }
            }
            Err(error) => ports.push(Port {
                device: name,
                number: 1,
                state: "-".into(),
                layer: Layer::Ethernet,
                mbps: 0,
                mtu: 0,
                gids: Vec::new(),
                preference: 0,
                unused: Some(format!("cannot open the device: {error}")),
            }),
        }
    }
    if ports.is_empty() { Err(lack(Lack::Driver)) } else { Ok(ports) }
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

/// The carrier of the interface under a RoCE port. When the interface goes down, transfers can fail before the
/// port's state has changed, but not before this has.
pub(super) struct Carrier(PathBuf);

impl Carrier {
    pub(super) fn under(End { device, port, gid_index, .. }: &End) -> Option<Self> {
        let nic = format!("{CLASS}/{device}/ports/{port}/gid_attrs/ndevs/{gid_index}");
        let nic = std::fs::read_to_string(nic).ok()?;
        Some(Self(format!("/sys/class/net/{}/carrier", nic.trim()).into()))
            .filter(|it| !it.is_lost())
    }

    /// The file of an interface that is down or gone cannot be read.
    pub(super) fn is_lost(&self) -> bool {
        match std::fs::read(&self.0) {
            Ok(state) => state.starts_with(b"0"),
            Err(error) => matches!(error.kind(), ErrorKind::InvalidInput | ErrorKind::NotFound),
        }
    }
}
