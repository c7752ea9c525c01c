//! A reliable-connection queue pair. All that it sends are writes with immediate data.

#![allow(unsafe_code)]

use std::io;
use std::ptr::{self, NonNull};
use std::sync::Arc;

use bincode::{Decode, Encode};
use bytemuck::Zeroable;

use super::abi;
use super::credits::{RECEIVE_DEPTH, SEND_DEPTH};
use super::device::{CompletionQueue, done, made, require};
use super::filter::Tuning;
use super::route::{End, Route};

/// The values of `max_inline_data` to try, since some adapters refuse one that is too large for them. Others succeed
/// and grant less. Inline data is carried in the request itself, which saves the adapter a read.
const INLINE_SIZES: [u32; 4] = [MAX_INLINE_BYTES as u32, 128, 64, 0];
pub(super) const MAX_INLINE_BYTES: usize = 256;
/// A packet is sent again after 4.096 µs × 2^18, about a second, so a link survives an outage of 7 s. The failure
/// detector notices a dead rank sooner.
const ACK_TIMEOUT: u8 = 18;
/// The retry count. Soft-RoCE takes 7 to mean for ever.
const RETRIES: u8 = 6;
/// 0.64 ms. The credits ensure that a receiver is always ready.
const RNR_TIMER: u8 = 12;

pub(super) struct QueuePair {
    completions: Arc<CompletionQueue>,
    raw: NonNull<abi::Qp>,
    pub(super) id: QueuePairId,
    pub(super) inline_bytes: usize,
}

/// What the peer needs to address a queue pair.
#[derive(Clone, Copy, Debug, Encode, Decode)]
pub(super) struct QueuePairId {
    number: u32,
    /// The first packet sequence number. It is random, so that packets for an earlier owner of `number` are
    /// dropped.
    psn: u32,
}

/// One RDMA write with immediate data.
pub(super) struct Write {
    pub(super) id: u64,
    pub(super) from: *const u8,
    pub(super) len: usize,
    /// `None` to send it inline.
    pub(super) local_key: Option<u32>,
    pub(super) to: u64,
    pub(super) remote_key: u32,
    pub(super) immediate: u32,
    pub(super) signalled: bool,
}

// SAFETY: libibverbs' objects belong to no thread.
unsafe impl Send for QueuePair {}

impl QueuePair {
    /// Creates a queue pair at `end` in the INIT state, in which receives can be posted.
    pub(super) fn new(completions: &Arc<CompletionQueue>, end: &End) -> io::Result<Self> {
        let (device, psn) = (&completions.device, u32::from_le_bytes(ringway_base::os::random()?));
        let create = |inline_bytes| {
            let mut init = abi::QpInitAttr::zeroed();
            (init.send_cq, init.recv_cq, init.qp_type) =
                (completions.raw, completions.raw, abi::QPT_RC);
            init.cap = abi::QpCap {
                max_send_wr: SEND_DEPTH,
                max_recv_wr: RECEIVE_DEPTH,
                max_send_sge: 1,
                max_recv_sge: 1,
                max_inline_data: inline_bytes,
            };
            // SAFETY: the domain and the queue are alive, and of one device.
            let raw = made(unsafe { (device.library.ibv_create_qp)(device.domain, &mut init) })?;
            Ok((raw, init.cap))
        };
        let none = Err(io::ErrorKind::Unsupported.into());
        let created: io::Result<_> =
            INLINE_SIZES.into_iter().fold(none, |made, size| made.or_else(|_| create(size)));
        let (raw, granted) = created?;
        let inline_bytes = (granted.max_inline_data as usize).min(MAX_INLINE_BYTES);
        // SAFETY: it has just been made.
        let number = unsafe { (*raw.as_ptr()).qp_num };
        let id = QueuePairId { number, psn: psn >> 8 };
        let pair = Self { completions: Arc::clone(completions), raw, id, inline_bytes };
        require("sends in flight", SEND_DEPTH, granted.max_send_wr)?;
        require("posted receives", RECEIVE_DEPTH, granted.max_recv_wr)?;
        require("buffers for each send", 1, granted.max_send_sge)?;
        let mut attr = abi::QpAttr::zeroed();
        (attr.port_num, attr.pkey_index) = (end.port, end.partition.index);
        attr.qp_access_flags = abi::ACCESS_REMOTE_WRITE;
        pair.modify(abi::QPS_INIT, abi::QP_PKEY_INDEX | abi::QP_PORT | abi::QP_ACCESS_FLAGS, attr)?;
        Ok(pair)
    }

    /// Moves the queue pair to RTR and then to RTS. On RoCE this blocks while the kernel resolves the peer's
    /// Ethernet address.
    pub(super) fn connect(
        &self,
        route: &Route,
        tuning: Tuning,
        peer: QueuePairId,
    ) -> io::Result<()> {
        let mut attr = abi::QpAttr::zeroed();
        attr.path_mtu =
            route.mtu.max(1).ilog2().saturating_sub(7).clamp(abi::MTU_256, abi::MTU_4096);
        (attr.dest_qp_num, attr.rq_psn, attr.min_rnr_timer) = (peer.number, peer.psn, RNR_TIMER);
        let address = &mut attr.ah_attr;
        (address.port_num, address.dlid) = (route.near.port, route.far.lid);
        address.sl = tuning.service_level.unwrap_or(0);
        if route.global {
            let header = &mut address.grh;
            (header.dgid.0, header.sgid_index) = (route.far.gid.octets(), route.near.gid_index);
            (header.hop_limit, address.is_global) = (u8::MAX, 1);
            header.traffic_class = tuning.traffic_class.unwrap_or(route.near.traffic_class);
        }
        let path = abi::QP_AV | abi::QP_PATH_MTU | abi::QP_DEST_QPN | abi::QP_RQ_PSN;
        self.modify(abi::QPS_RTR, path | abi::QP_MAX_DEST_RD_ATOMIC | abi::QP_MIN_RNR_TIMER, attr)?;

        let mut attr = abi::QpAttr::zeroed();
        attr.timeout = tuning.ack_timeout.unwrap_or(ACK_TIMEOUT);
        (attr.retry_cnt, attr.rnr_retry) = (tuning.retries.unwrap_or(RETRIES), RETRIES);
        attr.sq_psn = self.id.psn;
        let retries = abi::QP_TIMEOUT | abi::QP_RETRY_CNT | abi::QP_RNR_RETRY;
        self.modify(abi::QPS_RTS, retries | abi::QP_SQ_PSN | abi::QP_MAX_QP_RD_ATOMIC, attr)
    }

    /// Posts a receive. It has no buffer, and only lets one of the peer's writes produce a completion.
    pub(super) fn post_receive(&self, id: u64) -> io::Result<()> {
        let (mut request, post) = (abi::RecvWr::zeroed(), self.completions.device.ops.post_recv);
        request.wr_id = id;
        // SAFETY: the pair is alive, and the request names no memory.
        done(unsafe { post(self.raw.as_ptr(), &mut request, &mut ptr::null_mut()) })
    }

    /// # Safety
    ///
    /// Bytes that are sent inline can be read now. The adapter itself checks any others against their key.
    pub(super) unsafe fn write(&self, write: Write) -> io::Result<()> {
        let Write { id, from, len, local_key, to, remote_key, immediate, signalled } = write;
        let mut sge =
            abi::Sge { addr: from as u64, length: len as u32, lkey: local_key.unwrap_or(0) };
        let (mut request, post) = (abi::SendWr::zeroed(), self.completions.device.ops.post_send);
        // Some adapters take a scatter-gather entry of length 0 for one of 2 GiB, so an empty write has none.
        (request.wr_id, request.sg_list, request.num_sge) = (id, &raw mut sge, (len > 0).into());
        (request.opcode, request.imm_data) = (abi::WR_RDMA_WRITE_WITH_IMM, immediate.to_be());
        (request.remote_addr, request.rkey) = (to, remote_key);
        request.send_flags = if signalled { abi::SEND_SIGNALED } else { 0 }
            | if local_key.is_none() && len > 0 { abi::SEND_INLINE } else { 0 };
        // SAFETY: the pair is alive, and the caller vouches for the bytes.
        done(unsafe { post(self.raw.as_ptr(), &mut request, &mut ptr::null_mut()) })
    }

    /// Moves the queue pair to `state`. `fields` is the mask of the attributes that `attr` sets.
    fn modify(&self, state: u32, fields: i32, mut attr: abi::QpAttr) -> io::Result<()> {
        let modify = self.completions.device.library.ibv_modify_qp;
        attr.qp_state = state;
        // SAFETY: the pair is alive, and the kernel checks the values.
        done(unsafe { modify(self.raw.as_ptr(), &mut attr, fields | abi::QP_STATE) })
    }
}

impl Drop for QueuePair {
    /// After this the adapter touches none of the memory that its requests named.
    fn drop(&mut self) {
        // SAFETY: it is alive, and is not used again.
        unsafe { (self.completions.device.library.ibv_destroy_qp)(self.raw.as_ptr()) };
    }
}
