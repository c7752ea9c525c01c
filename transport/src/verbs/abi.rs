//! The parts of `infiniband/verbs.h` that we use. The `rdma-sys` feature checks all of them against
//! the header.
//!
//! A structure that libibverbs allocates is declared only up to the last field that we read.

#![allow(unsafe_code)]

use std::ffi::{c_char, c_int, c_void};

use bytemuck::Zeroable;

pub(super) const TRANSPORT_IB: c_int = 0;
pub(super) const PORT_DOWN: u32 = 1;
pub(super) const PORT_ACTIVE: u32 = 4;
pub(super) const LINK_LAYER_ETHERNET: u8 = 2;
pub(super) const GRH_REQUIRED: u8 = 1;
pub(super) const MTU_256: u32 = 1;
pub(super) const MTU_4096: u32 = 5;
pub(super) const ACCESS_LOCAL_WRITE: c_int = 1;
pub(super) const ACCESS_REMOTE_WRITE: c_int = 2;
pub(super) const ACCESS_RELAXED_ORDERING: c_int = 1 << 20;
pub(super) const QPT_RC: u32 = 2;
pub(super) const QPS_INIT: u32 = 1;
pub(super) const QPS_RTR: u32 = 2;
pub(super) const QPS_RTS: u32 = 3;
pub(super) const QP_STATE: c_int = 1;
pub(super) const QP_ACCESS_FLAGS: c_int = 1 << 3;
pub(super) const QP_PKEY_INDEX: c_int = 1 << 4;
pub(super) const QP_PORT: c_int = 1 << 5;
pub(super) const QP_AV: c_int = 1 << 7;
pub(super) const QP_PATH_MTU: c_int = 1 << 8;
pub(super) const QP_TIMEOUT: c_int = 1 << 9;
pub(super) const QP_RETRY_CNT: c_int = 1 << 10;
pub(super) const QP_RNR_RETRY: c_int = 1 << 11;
pub(super) const QP_RQ_PSN: c_int = 1 << 12;
pub(super) const QP_MAX_QP_RD_ATOMIC: c_int = 1 << 13;
pub(super) const QP_MIN_RNR_TIMER: c_int = 1 << 15;
pub(super) const QP_SQ_PSN: c_int = 1 << 16;
pub(super) const QP_MAX_DEST_RD_ATOMIC: c_int = 1 << 17;
pub(super) const QP_DEST_QPN: c_int = 1 << 20;
pub(super) const WR_RDMA_WRITE_WITH_IMM: u32 = 1;
pub(super) const SEND_SIGNALED: u32 = 1 << 1;
pub(super) const SEND_INLINE: u32 = 1 << 3;
pub(super) const WC_SUCCESS: u32 = 0;
pub(super) const WC_WR_FLUSH_ERR: u32 = 5;
pub(super) const WC_RECV_RDMA_WITH_IMM: u32 = 129;

pub(super) type Pd = c_void;

#[repr(C)]
pub(super) struct Device {
    _ops: [usize; 2],
    _node_type: c_int,
    pub(super) transport_type: c_int,
    pub(super) name: [c_char; 64],
}

#[repr(C)]
pub(super) struct Context {
    _device: usize,
    pub(super) ops: Ops,
    pub(super) cmd_fd: c_int,
    pub(super) async_fd: c_int,
}

/// The calls of the data path, which the header inlines and the library does not export.
#[repr(C)]
#[derive(Clone, Copy)]
pub(super) struct Ops {
    _before: [usize; 11],
    pub(super) poll_cq: unsafe extern "C" fn(*mut Cq, c_int, *mut Wc) -> c_int,
    pub(super) req_notify_cq: unsafe extern "C" fn(*mut Cq, c_int) -> c_int,
    _between: [usize; 12],
    pub(super) post_send: unsafe extern "C" fn(*mut Qp, *mut SendWr, *mut *mut SendWr) -> c_int,
    pub(super) post_recv: unsafe extern "C" fn(*mut Qp, *mut RecvWr, *mut *mut RecvWr) -> c_int,
    _after: [usize; 5],
}

#[repr(C)]
pub(super) struct CompChannel {
    _context: usize,
    pub(super) fd: c_int,
}

#[repr(C)]
pub(super) struct Cq {
    _before: [usize; 3],
    _handle: u32,
    pub(super) cqe: c_int,
}

#[repr(C)]
pub(super) struct Mr {
    _before: [usize; 4],
    _handle: u32,
    pub(super) lkey: u32,
    pub(super) rkey: u32,
}

#[repr(C)]
pub(super) struct Qp {
    _before: [usize; 6],
    _handle: u32,
    pub(super) qp_num: u32,
}

#[repr(C)]
#[derive(Zeroable)]
pub(super) struct PortAttr {
    pub(super) state: u32,
    _max_mtu: u32,
    pub(super) active_mtu: u32,
    pub(super) gid_tbl_len: c_int,
    _counters: [u32; 4],
    pub(super) pkey_tbl_len: u16,
    pub(super) lid: u16,
    _subnet: [u8; 10],
    pub(super) link_layer: u8,
    pub(super) flags: u8,
    /// It grows between releases.
    _room: [u64; 16],
}

#[repr(C, align(8))]
#[derive(Clone, Copy, Zeroable)]
pub(super) struct Gid(pub(super) [u8; 16]);

#[repr(C)]
#[derive(Zeroable)]
pub(super) struct QpCap {
    pub(super) max_send_wr: u32,
    pub(super) max_recv_wr: u32,
    pub(super) max_send_sge: u32,
    pub(super) max_recv_sge: u32,
    pub(super) max_inline_data: u32,
}

#[repr(C)]
#[derive(Zeroable)]
pub(super) struct QpInitAttr {
    _qp_context: usize,
    pub(super) send_cq: *mut Cq,
    pub(super) recv_cq: *mut Cq,
    _srq: usize,
    pub(super) cap: QpCap,
    pub(super) qp_type: u32,
    _sq_sig_all: c_int,
}

#[repr(C)]
#[derive(Zeroable)]
pub(super) struct GlobalRoute {
    pub(super) dgid: Gid,
    _flow_label: u32,
    pub(super) sgid_index: u8,
    pub(super) hop_limit: u8,
    pub(super) traffic_class: u8,
}

#[repr(C)]
#[derive(Zeroable)]
pub(super) struct AhAttr {
    pub(super) grh: GlobalRoute,
    pub(super) dlid: u16,
    pub(super) sl: u8,
    _path: [u8; 2],
    pub(super) is_global: u8,
    pub(super) port_num: u8,
}

#[repr(C)]
#[derive(Zeroable)]
pub(super) struct QpAttr {
    pub(super) qp_state: u32,
    _cur_qp_state: u32,
    pub(super) path_mtu: u32,
    _path_mig_state: u32,
    _qkey: u32,
    pub(super) rq_psn: u32,
    pub(super) sq_psn: u32,
    pub(super) dest_qp_num: u32,
    pub(super) qp_access_flags: c_int,
    _cap: QpCap,
    pub(super) ah_attr: AhAttr,
    _alt_ah_attr: AhAttr,
    pub(super) pkey_index: u16,
    _alt_pkey_index: u16,
    _depths: [u8; 4],
    pub(super) min_rnr_timer: u8,
    pub(super) port_num: u8,
    pub(super) timeout: u8,
    pub(super) retry_cnt: u8,
    pub(super) rnr_retry: u8,
    _alternative: [u8; 2],
    _rate_limit: u32,
}

#[repr(C)]
pub(super) struct Sge {
    pub(super) addr: u64,
    pub(super) length: u32,
    pub(super) lkey: u32,
}

#[repr(C)]
#[derive(Zeroable)]
pub(super) struct SendWr {
    pub(super) wr_id: u64,
    _next: usize,
    pub(super) sg_list: *mut Sge,
    pub(super) num_sge: c_int,
    pub(super) opcode: u32,
    pub(super) send_flags: u32,
    /// Big-endian.
    pub(super) imm_data: u32,
    pub(super) remote_addr: u64,
    pub(super) rkey: u32,
    _unions: [u64; 9],
}

#[repr(C)]
#[derive(Zeroable)]
pub(super) struct RecvWr {
    pub(super) wr_id: u64,
    _next: usize,
    _sg_list: usize,
    _num_sge: c_int,
}

#[repr(C)]
#[derive(Clone, Copy, Zeroable)]
pub(super) struct Wc {
    pub(super) wr_id: u64,
    pub(super) status: u32,
    /// It means nothing unless the status is success.
    pub(super) opcode: u32,
    _vendor_err: u32,
    pub(super) byte_len: u32,
    pub(super) imm_data: u32,
    _source: [u32; 5],
}
