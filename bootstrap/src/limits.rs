//! The sizes that both the rendezvous and the stores enforce.

/// The most that one rank may offer in one exchange.
pub const MAX_OFFER_BYTES: usize = 64 << 10;
/// The most that an exchange may return. No value in a store is larger.
pub const MAX_RESULT_BYTES: usize = 8 << 20;
/// The most that the settings which ranks compare may take, encoded.
pub const MAX_AGREED_BYTES: usize = 8 << 10;
/// The most that a participant passes on at once, encoded. Any one message fits.
pub const MAX_BATCH_BYTES: usize = MAX_OFFER_BYTES + MAX_AGREED_BYTES + (1 << 10);
