//! What a rank reads while it upgrades a link to shared memory, to verbs or to several rails.

use std::net::Ipv4Addr;

use ringway_base::codec;
use ringway_control::dial::Purpose;
use ringway_fuzz::{Input, assert_printable};
use ringway_transport::negotiation::{Negotiation, SetupError};
use ringway_transport::rails::MAX_RAILS;
use ringway_transport::verbs::{Gid, Layer, Partition, Port};
use ringway_transport::{shm, verbs};
use tokio::io::{join, sink};

use crate::stream;

/// One end's result of a step.
type Step<T> = Result<T, String>;

pub async fn shared_memory(input: &mut Input<'_>) {
    let name = input.message::<Step<[u8; 32]>>();
    let messages = [name, input.message::<Step<()>>(), input.message::<Step<()>>()];
    negotiate(&messages, input, shm::fuzz::negotiate).await;
}

pub async fn verbs(input: &mut Input<'_>) {
    let ours = ports(input, |_| "mlx5_0".into());
    let theirs = match input.flag() {
        true => input.message::<Vec<Port>>().to_vec(),
        false => codec::encode(&ports(input, Input::text)),
    };
    let messages = [&theirs, input.message::<Step<[u64; 5]>>()];
    let writes = input.chunk();
    negotiate(&messages, input, async |negotiation| {
        verbs::fuzz::routes(ours, negotiation).await?.into_iter().for_each(assert_printable);
        let their_ring = verbs::fuzz::address(negotiation).await?;
        // Each write refunds one receive and some bytes, and an odd one is direct.
        let immediate = |byte: u32| byte << 31 | 1 << 22 | byte << 4;
        let writes = writes.iter().map(|&byte| (byte.into(), immediate(byte.into())));
        let _ = verbs::fuzz::credits(their_ring, [(0, 0)].into_iter().chain(writes));
        Ok(())
    })
    .await;
}

/// A link gets only rails that have arrived, in the order of the peer's list, and no more than it can hold.
pub async fn rails(input: &mut Input<'_>) {
    let arrived = Vec::from_iter(input.chunk().iter().map(|&number| Purpose::Rail(0, number)));
    let messages = [input.message::<u64>(), input.message::<Vec<Purpose>>()];
    negotiate(&messages, input, async |negotiation| {
        negotiation.swap(&0u64).await?;
        let listed = negotiation.swap(&Vec::<Purpose>::new()).await?;
        let rails = ringway_control::rails::fuzz_rails(listed.clone(), &arrived).await;
        let mut listed = listed.iter();
        assert!(rails.len() < MAX_RAILS);
        assert!(rails.iter().all(|rail| arrived.contains(rail) && listed.any(|one| one == rail)));
        Ok(())
    })
    .await;
}

/// Takes `steps` with a peer that sends `messages`.
async fn negotiate(
    messages: &[&[u8]],
    input: &mut Input<'_>,
    steps: impl AsyncFnOnce(&mut Negotiation<'_>) -> Result<(), SetupError>,
) {
    let ((me, peer), stream) = (input.pick(&[(0, 1), (1, 0), (9, 2)]), stream(messages, input));
    let mut socket = join(&stream[..], sink());
    steps(&mut Negotiation::new(&mut socket, me, peer))
        .await
        .err()
        .into_iter()
        .for_each(assert_printable);
}

/// Well-formed ports, of which many pairs have a route.
fn ports<'a>(input: &mut Input<'a>, name: impl Fn(&mut Input<'a>) -> String) -> Vec<Port> {
    let gid = |input: &mut Input<'_>, index| {
        let [first, second] = input.pick(&[[10, 0], [10, 1], [169, 254]]);
        let mapped = Ipv4Addr::new(first, second, 0, 1).to_ipv6_mapped();
        let address = input.pick(&[mapped, mapped, (0xfe80_u128 << 112).into(), 1u128.into()]);
        Gid {
            index,
            address,
            v2: !input.flag(),
            nic: None,
            allowed: true,
            is_foreign: input.flag(),
        }
    };
    let count = input.below(6) as u8;
    let port = |number| Port {
        device: name(input),
        number,
        layer: match input.flag() {
            true => Layer::InfiniBand { lid: input.byte().into(), needs_gid: input.flag() },
            false => Layer::Ethernet,
        },
        mbps: input.number() as u32,
        mtu: input.number() as u32,
        gids: (0..=input.below(3) as u8).map(|index| gid(input, index)).collect(),
        partitions: vec![Partition { index: 0, key: input.pick(&[0xffff, 0x7fff, 0x8001]) }],
        is_on_other_node: input.flag(),
        preference: input.byte(),
        ..Port::default()
    };
    (0..count).map(port).collect()
}
