//! A reliable-connection queue pair. All that it sends are writes with immediate data.

#![allow(unsafe_code)]

use std::io;
use std::ptr::{self, NonNull};
use std::sync::Arc;

use bincode::{Decode, Encode};
use bytemuck::Zeroable;

use super::abi;
use super::device::{Completions, done, made};
use super::filter::Priority;
use super::ledger::{RECEIVE_DEPTH, SEND_DEPTH};
use super::route::Route;

/// How much a request may carry within itself, which spares the adapter a read. Adapters refuse a wish that
/// is too large for them.
const INLINE_WISHES: [u32; 4] = [MAX_INLINE_BYTES as u32, 128, 64, 0];
pub(super) const MAX_INLINE_BYTES: usize = 256;
/// A packet is sent again after 4.096 µs × 2^18, about a second, so a link outlasts a pause of 7 s.
/// Deaths are found sooner, and by other means.
const ACK_TIMEOUT: u8 = 18;
/// 7 would be for ever on Soft-RoCE.
const RETRIES: u8 = 6;
/// 0.64 ms. Credits see to it that a receiver is never unready.
const RNR_TIMER: u8 = 12;

pub(super) struct Pair {
    completions: Arc<Completions>,
    raw: NonNull<abi::Qp>,
    pub(super) name: Name,
    pub(super) inline_bytes: usize,
}

/// What the other end must know of a pair.
#[derive(Clone, Copy, Debug, Encode, Decode)]
pub(super) struct Name {
    number: u32,
    /// Random, so that packets meant for an earlier owner of the number are dropped.
    first_packet: u32,
}

/// One request.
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
unsafe impl Send for Pair {}

impl Pair {
    /// A pair on `port` that is ready to be given receives.
    pub(super) fn new(completions: &Arc<Completions>, port: u8) -> io::Result<Self> {
        let (device, first_packet) =
            (&completions.device, u32::from_le_bytes(ringway_base::os::random()?));
        let create = |inline_bytes| {
            let mut wish = abi::QpInitAttr::zeroed();
            (wish.send_cq, wish.recv_cq, wish.qp_type) =
                (completions.raw, completions.raw, abi::QPT_RC);
            wish.cap = abi::QpCap {
                max_send_wr: SEND_DEPTH,
                max_recv_wr: RECEIVE_DEPTH,
                max_send_sge: 1,
                max_recv_sge: 1,
                max_inline_data: inline_bytes,
            };
            // SAFETY: the domain and the queue are alive, and of one device.
            let raw = made(unsafe { (device.library.ibv_create_qp)(device.domain, &mut wish) })?;
            Ok((raw, inline_bytes as usize))
        };
        let none = Err(io::ErrorKind::Unsupported.into());
        let created: io::Result<_> =
            INLINE_WISHES.into_iter().fold(none, |made, wish| made.or_else(|_| create(wish)));
        let (raw, inline_bytes) = created?;
        // SAFETY: it has just been made.
        let number = unsafe { (*raw.as_ptr()).qp_num };
        let name = Name { number, first_packet: first_packet >> 8 };
        let pair = Self { completions: Arc::clone(completions), raw, name, inline_bytes };
        pair.enter(
            abi::QPS_INIT,
            abi::QP_PKEY_INDEX | abi::QP_PORT | abi::QP_ACCESS_FLAGS,
            |to| {
                (to.port_num, to.qp_access_flags) = (port, abi::ACCESS_REMOTE_WRITE);
            },
        )?;
        Ok(pair)
    }

    /// Makes it ready to receive and to send. On RoCE this blocks while the kernel looks for the peer's
    /// Ethernet address.
    pub(super) fn connect(&self, route: &Route, priority: Priority, peer: Name) -> io::Result<()> {
        let path = abi::QP_AV | abi::QP_PATH_MTU | abi::QP_DEST_QPN | abi::QP_RQ_PSN;
        self.enter(
            abi::QPS_RTR,
            path | abi::QP_MAX_DEST_RD_ATOMIC | abi::QP_MIN_RNR_TIMER,
            |to| {
                to.path_mtu =
                    (route.mtu.max(1).ilog2().saturating_sub(7)).clamp(abi::MTU_256, abi::MTU_4096);
                (to.dest_qp_num, to.rq_psn, to.min_rnr_timer) =
                    (peer.number, peer.first_packet, RNR_TIMER);
                let address = &mut to.ah_attr;
                (address.port_num, address.dlid) = (route.near.port, route.far.lid);
                address.sl = priority.service_level;
                if route.global {
                    let header = &mut address.grh;
                    (header.dgid.0, header.sgid_index) =
                        (route.far.gid.octets(), route.near.gid_index);
                    (header.hop_limit, address.is_global) = (u8::MAX, 1);
                    header.traffic_class = priority.traffic_class;
                }
            },
        )?;
        let retries = abi::QP_TIMEOUT | abi::QP_RETRY_CNT | abi::QP_RNR_RETRY;
        self.enter(abi::QPS_RTS, retries | abi::QP_SQ_PSN | abi::QP_MAX_QP_RD_ATOMIC, |to| {
            (to.timeout, to.retry_cnt, to.rnr_retry) = (ACK_TIMEOUT, RETRIES, RETRIES);
            to.sq_psn = self.name.first_packet;
        })
    }

    /// Posts a receive, which has no buffer: it only lets one write of the peer's be announced.
    pub(super) fn expect(&self, id: u64) -> io::Result<()> {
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
        let mut piece =
            abi::Sge { addr: from as u64, length: len as u32, lkey: local_key.unwrap_or(0) };
        let (mut request, post) = (abi::SendWr::zeroed(), self.completions.device.ops.post_send);
        // To some adapters, a piece of no length is one of 2 GiB.
        (request.wr_id, request.sg_list, request.num_sge) = (id, &raw mut piece, (len > 0).into());
        (request.opcode, request.imm_data) = (abi::WR_RDMA_WRITE_WITH_IMM, immediate.to_be());
        (request.remote_addr, request.rkey) = (to, remote_key);
        request.send_flags = if signalled { abi::SEND_SIGNALED } else { 0 }
            | if local_key.is_none() && len > 0 { abi::SEND_INLINE } else { 0 };
        // SAFETY: the pair is alive, and the caller vouches for the bytes.
        done(unsafe { post(self.raw.as_ptr(), &mut request, &mut ptr::null_mut()) })
    }

    fn enter(
        &self,
        state: u32,
        fields: i32,
        fill: impl FnOnce(&mut abi::QpAttr),
    ) -> io::Result<()> {
        let (mut to, modify) =
            (abi::QpAttr::zeroed(), self.completions.device.library.ibv_modify_qp);
        to.qp_state = state;
        fill(&mut to);
        // SAFETY: the pair is alive, and the kernel checks the values.
        done(unsafe { modify(self.raw.as_ptr(), &mut to, fields | abi::QP_STATE) })
    }
}

impl Drop for Pair {
    /// After this the adapter touches none of the memory that its requests named.
    fn drop(&mut self) {
        // SAFETY: it is alive, and is not used again.
        unsafe { (self.completions.device.library.ibv_destroy_qp)(self.raw.as_ptr()) };
    }
}
