//! Checks every size, offset and constant of [`abi`](super::abi) against rdma-sys, which is generated from the
//! installed header. A difference fails the build. rdma-sys lacks the two constants that have no type in the
//! header: `LINK_LAYER_ETHERNET` and `GRH_REQUIRED`.

use std::mem::offset_of;

use rdma_sys as sys;

use super::abi::*;

/// `ours == theirs` has the same size; `ours <= theirs` is a prefix; `ours >= theirs` leaves room.
macro_rules! layouts {
    ($($ours:ident $size:tt $theirs:ident { $($field:ident $(= $($path:ident).+)?),* })*) => {$(
        const _: () = assert!(size_of::<$ours>() $size size_of::<sys::$theirs>());
        $(const _: () =
            assert!(offset_of!($ours, $field) == layouts!(@offset $theirs $field $($($path).+)?));)*
    )*};
    (@offset $theirs:ident $field:ident) => { offset_of!(sys::$theirs, $field) };
    (@offset $theirs:ident $field:ident $($path:ident).+) => { offset_of!(sys::$theirs, $($path).+) };
}

layouts! {
    Device <= ibv_device { transport_type, name }
    Context <= ibv_context { ops, cmd_fd, async_fd }
    Ops == ibv_context_ops { poll_cq, req_notify_cq, post_send, post_recv }
    CompChannel <= ibv_comp_channel { fd }
    Cq <= ibv_cq { cqe }
    Mr <= ibv_mr { lkey, rkey }
    Qp <= ibv_qp { qp_num }
    PortAttr >= ibv_port_attr { state, active_mtu, gid_tbl_len, pkey_tbl_len, lid, link_layer, flags }
    Gid == ibv_gid {}
    QpCap == ibv_qp_cap { max_send_wr, max_recv_wr, max_send_sge, max_recv_sge, max_inline_data }
    QpInitAttr == ibv_qp_init_attr { send_cq, recv_cq, cap, qp_type }
    GlobalRoute == ibv_global_route { dgid, sgid_index, hop_limit, traffic_class }
    AhAttr == ibv_ah_attr { grh, dlid, sl, is_global, port_num }
    QpAttr == ibv_qp_attr {
        qp_state, path_mtu, rq_psn, sq_psn, dest_qp_num, qp_access_flags, ah_attr, min_rnr_timer,
        pkey_index, port_num, timeout, retry_cnt, rnr_retry
    }
    Sge == ibv_sge { addr, length, lkey }
    SendWr == ibv_send_wr {
        wr_id, sg_list, num_sge, opcode, send_flags, imm_data = imm_data_invalidated_rkey_union,
        remote_addr = wr.rdma.remote_addr, rkey = wr.rdma.rkey
    }
    RecvWr == ibv_recv_wr { wr_id }
    Wc == ibv_wc { wr_id, status, opcode, byte_len, imm_data = imm_data_invalidated_rkey_union }
}

macro_rules! constants {
    ($($ours:ident = $theirs:expr;)*) => {
        $(const _: () = assert!($ours as i64 == $theirs as i64);)*
    };
}

constants! {
    TRANSPORT_IB = sys::ibv_transport_type::IBV_TRANSPORT_IB;
    PORT_DOWN = sys::ibv_port_state::IBV_PORT_DOWN;
    PORT_ACTIVE = sys::ibv_port_state::IBV_PORT_ACTIVE;
    MTU_256 = sys::ibv_mtu::IBV_MTU_256;
    MTU_4096 = sys::ibv_mtu::IBV_MTU_4096;
    ACCESS_LOCAL_WRITE = sys::ibv_access_flags::IBV_ACCESS_LOCAL_WRITE.0;
    ACCESS_REMOTE_WRITE = sys::ibv_access_flags::IBV_ACCESS_REMOTE_WRITE.0;
    ACCESS_RELAXED_ORDERING = sys::ibv_access_flags::IBV_ACCESS_RELAXED_ORDERING.0;
    QPT_RC = sys::ibv_qp_type::IBV_QPT_RC;
    QPS_INIT = sys::ibv_qp_state::IBV_QPS_INIT;
    QPS_RTR = sys::ibv_qp_state::IBV_QPS_RTR;
    QPS_RTS = sys::ibv_qp_state::IBV_QPS_RTS;
    QP_STATE = sys::ibv_qp_attr_mask::IBV_QP_STATE.0;
    QP_ACCESS_FLAGS = sys::ibv_qp_attr_mask::IBV_QP_ACCESS_FLAGS.0;
    QP_PKEY_INDEX = sys::ibv_qp_attr_mask::IBV_QP_PKEY_INDEX.0;
    QP_PORT = sys::ibv_qp_attr_mask::IBV_QP_PORT.0;
    QP_AV = sys::ibv_qp_attr_mask::IBV_QP_AV.0;
    QP_PATH_MTU = sys::ibv_qp_attr_mask::IBV_QP_PATH_MTU.0;
    QP_TIMEOUT = sys::ibv_qp_attr_mask::IBV_QP_TIMEOUT.0;
    QP_RETRY_CNT = sys::ibv_qp_attr_mask::IBV_QP_RETRY_CNT.0;
    QP_RNR_RETRY = sys::ibv_qp_attr_mask::IBV_QP_RNR_RETRY.0;
    QP_RQ_PSN = sys::ibv_qp_attr_mask::IBV_QP_RQ_PSN.0;
    QP_MAX_QP_RD_ATOMIC = sys::ibv_qp_attr_mask::IBV_QP_MAX_QP_RD_ATOMIC.0;
    QP_MIN_RNR_TIMER = sys::ibv_qp_attr_mask::IBV_QP_MIN_RNR_TIMER.0;
    QP_SQ_PSN = sys::ibv_qp_attr_mask::IBV_QP_SQ_PSN.0;
    QP_MAX_DEST_RD_ATOMIC = sys::ibv_qp_attr_mask::IBV_QP_MAX_DEST_RD_ATOMIC.0;
    QP_DEST_QPN = sys::ibv_qp_attr_mask::IBV_QP_DEST_QPN.0;
    WR_RDMA_WRITE_WITH_IMM = sys::ibv_wr_opcode::IBV_WR_RDMA_WRITE_WITH_IMM;
    SEND_SIGNALED = sys::ibv_send_flags::IBV_SEND_SIGNALED.0;
    SEND_INLINE = sys::ibv_send_flags::IBV_SEND_INLINE.0;
    WC_SUCCESS = sys::ibv_wc_status::IBV_WC_SUCCESS;
    WC_WR_FLUSH_ERR = sys::ibv_wc_status::IBV_WC_WR_FLUSH_ERR;
    WC_RECV_RDMA_WITH_IMM = sys::ibv_wc_opcode::IBV_WC_RECV_RDMA_WITH_IMM;
}
