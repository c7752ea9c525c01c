//! What the fuzz targets need of verbs. None of it touches an adapter.

use ringway_base::codec;

use super::choice::{MAX_SEARCHED, search, select};
use super::connect::swap_ports;
use super::credits::{Arrival, Credits, Destination, Input, RING_BYTES, Source};
use super::port::Port;
use super::stream::Address;
use crate::connection::MAX_VERBS_RAILS;
use crate::negotiation::{Negotiation, SetupError};

/// The length of our ring, and of our staging buffer.
const OUR_BYTES: usize = RING_BYTES.start;

/// Swaps ports with the peer. Returns the description of each route that would be tested.
pub async fn routes(
    ours: Vec<Port>,
    negotiation: &mut Negotiation<'_>,
) -> Result<Vec<String>, SetupError> {
    let all = swap_ports(ours, negotiation).await?;
    let first = select(&all, MAX_VERBS_RAILS, all.len(), false);
    let others = search(&all, &first);
    assert!((1..=MAX_VERBS_RAILS).contains(&first.len()) && others.len() <= MAX_SEARCHED);
    Ok(first.iter().chain(&others).map(|&index| all[index].route.to_string()).collect())
}

/// Swaps the addresses of a stream with the peer. Returns the length of the peer's ring.
pub async fn address(negotiation: &mut Negotiation<'_>) -> Result<usize, SetupError> {
    let ours: Address = codec::decode(&[0; 5])?;
    let ((), theirs) = negotiation.offer(Ok(((), ours))).await?;
    theirs.ring_bytes().map_err(|error| SetupError::Path(error.to_string()))
}

/// Applies the peer's `writes`, each a length and its immediate data, and reads and writes after each. No read or
/// write may leave its buffer. An error says which rule the peer broke.
pub fn credits(
    their_ring: usize,
    writes: impl Iterator<Item = (u32, u32)>,
) -> Result<(), &'static str> {
    let mut credits = Credits::new(OUR_BYTES, their_ring, OUR_BYTES);
    let sources = [Source::Inline, Source::Staging, Source::Caller(0)];
    for ((len, immediate), source) in writes.zip(sources.into_iter().cycle()) {
        credits.arrive(Arrival { len, immediate })?;
        credits.complete(u32::from(!credits.is_settled()));
        match credits.input() {
            Some(Input::Ring(unread)) => {
                assert!(unread.end <= OUR_BYTES);
                credits.consume(unread.len());
            }
            Some(Input::Direct(len)) => credits.consume(len.div_ceil(2)),
            None => {}
        }
        if credits.should_refund() {
            credits.post(Source::Inline, Destination::Ring, 0, false);
        }
        if let len @ 1.. = credits.room(source, Destination::Ring) {
            assert!(source != Source::Staging || credits.staging_offset() + len <= OUR_BYTES);
            let entry = credits.post(source, Destination::Ring, len, false);
            assert!(entry.ring_offset + len <= their_ring);
        }
    }
    Ok(())
}
