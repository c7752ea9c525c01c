//! What the fuzz targets need of verbs. None of it touches an adapter.

use ringway_base::codec;

use super::connect::{no_route, swap_ports};
use super::credits::{Credits, Progress, RING_BYTES, Source};
use super::port::Port;
use super::route::MAX_ROUTES;
use super::stream::Address;
use crate::negotiation::{Negotiation, SetupError};

/// The length of our ring, and of our staging buffer.
const OUR_BYTES: usize = RING_BYTES.start;

/// Swaps ports with the peer. Returns the description of each route, or else of why there is none.
pub async fn routes(
    ours: &Vec<Port>,
    negotiation: &mut Negotiation<'_>,
) -> Result<Vec<String>, SetupError> {
    let (theirs, routes) = swap_ports(ours, negotiation).await?;
    assert!(routes.len() <= MAX_ROUTES);
    match routes.is_empty() {
        true => Err(SetupError::Path(no_route(ours, &theirs))),
        false => Ok(routes.iter().map(ToString::to_string).collect()),
    }
}

/// Swaps the addresses of a stream with the peer, and agrees on the result. Returns the length of the peer's ring.
pub async fn address(negotiation: &mut Negotiation<'_>) -> Result<usize, SetupError> {
    let ours: Address = codec::decode(&[0; 5])?;
    let ((), theirs) = negotiation.offer(Ok(((), ours))).await?;
    let ring_bytes = theirs.ring_bytes().map_err(|error| error.to_string());
    negotiation.agree(ring_bytes.clone().map(drop)).await?;
    ring_bytes.map_err(SetupError::Path)
}

/// Applies the peer's `writes`, each a length and its immediate data, and reads and writes after each. No read or
/// write may leave its buffer. An error says which rule the peer broke.
pub fn credits(
    their_ring: usize,
    writes: impl Iterator<Item = (u32, u32)>,
) -> Result<(), &'static str> {
    let mut credits = Credits::new(OUR_BYTES, their_ring, OUR_BYTES);
    let sources = [Source::Inline, Source::Staging, Source::Caller];
    for ((bytes, immediate), source) in writes.zip(sources.into_iter().cycle()) {
        let mut progress = Progress::default();
        progress.arrived(bytes, immediate);
        progress.completions = u32::from(!credits.is_settled());
        credits.update(progress)?;
        let unread = credits.unread();
        assert!(unread.end <= OUR_BYTES);
        credits.consume(unread.len());
        if credits.should_refund() {
            credits.post(Source::Inline, 0);
        }
        if let len @ 1.. = credits.room(source) {
            assert!(source != Source::Staging || credits.staging_offset() + len <= OUR_BYTES);
            assert!(credits.post(source, len).ring_offset + len <= their_ring);
        }
    }
    Ok(())
}
