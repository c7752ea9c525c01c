//! Asking this host for its RDMA ports.

use std::net::{IpAddr, Ipv6Addr};
use std::sync::Arc;
use std::{fmt, io};

use bincode::{Decode, Encode};
use ringway_base::{os, text};

use super::abi;
use super::device::{self, Device};
use super::filter::Filter;
use super::library::{Library, library};
use super::port::{Gid, Layer, Partition, Port};
use super::sysfs::{self, Folder};
use crate::interface::{self, Policy};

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

/// Lists every port, used or not, in PCI order. If there is none, the error has the reason's kind and its full text.
pub fn survey(filter: &Filter, interfaces: &Policy) -> Result<Vec<Port>, (Unavailable, String)> {
    survey_with(filter, interfaces, &os::cores(), |library, name| Some(Device::open(library, name)))
}

/// The same, for a rank that runs on `cores`. A device that `open` passes over is listed by its name alone.
pub(super) fn survey_with(
    filter: &Filter,
    interfaces: &Policy,
    cores: &[u16],
    open: impl Fn(&'static Library, &str) -> Option<io::Result<Arc<Device>>>,
) -> Result<Vec<Port>, (Unavailable, String)> {
    let lack = |lack: Unavailable| (lack, lack.to_string());
    // The library is not even loaded on the many hosts where it would find nothing.
    if !sysfs::has_devices() {
        return Err(lack(Unavailable::Device));
    }
    let library = library().map_err(|why| {
        (Unavailable::Library, format!("{}: {}", Unavailable::Library, text::printable(why, 200)))
    })?;
    let addresses = interface::discover().unwrap_or_default();
    let admitted = interfaces.admitted(&addresses);
    let own = Vec::from_iter(addresses.iter().map(|address| address.endpoint.ip));
    let mut ports = Vec::new();
    for listing in device::list(library) {
        let folder = Folder::of(&listing.name);
        let mut blank = Port {
            device: text::printable(&listing.name, 64),
            number: 1,
            state: "-".into(),
            pci: folder.pci(),
            is_on_other_node: folder.is_remote_from(cores),
            ..Port::default()
        };
        if !listing.is_ib_transport {
            blank.skip("it is neither InfiniBand nor RoCE");
        }
        match open(library, &listing.name) {
            Some(Ok(device)) => ports.extend((1..=MAX_PORTS_OF_A_DEVICE).map_while(|number| {
                describe(&device, &folder, Port { number, ..blank.clone() }, &own)
            })),
            Some(Err(error)) => {
                blank.skip(format_args!("cannot open the device: {error}"));
                ports.push(blank);
            }
            None => ports.push(blank),
        }
    }
    ports.iter_mut().for_each(|port| filter.apply(port, admitted.as_deref()));
    ports.sort_by_key(|port| (port.pci.is_none(), port.pci.clone(), port.device.clone()));
    if ports.is_empty() { Err(lack(Unavailable::Driver)) } else { Ok(ports) }
}

/// Fills in what is particular to one port of a device. The rank has the addresses `own`.
fn describe(device: &Device, folder: &Folder, mut port: Port, own: &[IpAddr]) -> Option<Port> {
    let (number, attributes) = (port.number, device.port(port.number)?);
    let is_roce = attributes.link_layer == abi::LINK_LAYER_ETHERNET;
    let gid = |index| {
        let address = Ipv6Addr::from(device.gid(number, index)?);
        Some(Gid {
            index,
            address,
            v2: folder.is_roce_v2(number, index),
            nic: folder.nic(number, index).map(|nic| text::printable(&nic, 32)),
            allowed: true,
            is_foreign: is_roce && !own.contains(&address.to_canonical()),
        })
    };
    let indexes = (0..=u8::MAX).take(attributes.gid_tbl_len.try_into().unwrap_or(0));
    port.gids = indexes.filter_map(gid).collect();
    if !is_roce {
        let needs_gid = attributes.flags & abi::GRH_REQUIRED != 0;
        port.layer = Layer::InfiniBand { lid: attributes.lid, needs_gid };
        let partition = |index| Some(Partition { index, key: device.pkey(number, index)? });
        port.partitions = (0..attributes.pkey_tbl_len).filter_map(partition).collect();
    }
    let (state, unused) = state(&attributes);
    port.state = state.into();
    unused.into_iter().for_each(|why| port.skip(why));
    port.mbps = folder.mbps(number).unwrap_or(0);
    port.mtu = 128 << attributes.active_mtu.clamp(abi::MTU_256, abi::MTU_4096);
    port.traffic_class = folder.traffic_class(number).unwrap_or(0);
    Some(port)
}

/// The name of a port's state, and why it cannot be used in that state.
pub(super) fn state(port: &abi::PortAttr) -> (&'static str, Option<&'static str>) {
    match port.state {
        abi::PORT_ACTIVE.. => ("active", None),
        ..=abi::PORT_DOWN => ("down", Some("the port is down")),
        _ => ("starting", Some("no subnet manager has brought the port up")),
    }
}
