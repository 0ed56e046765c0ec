//! How both ends set up a connection's socket.

use std::io;

use socket2::SockRef;

/// Sends small writes at once, and within one machine sends large ones unpaced.
///
/// Loopback has no link to congest. Yet where BBR is the system's default, it paces such a
/// connection with a timer for every few packets, which nearly halves its rate.
pub fn tune(socket: SockRef<'_>) -> io::Result<()> {
    #[cfg(target_os = "linux")]
    if socket.peer_addr()?.as_socket().is_some_and(|peer| peer.ip().to_canonical().is_loopback()) {
        // Every kernel has Reno. One that refuses it is only slower.
        let _ = socket.set_tcp_congestion(b"reno");
    }
    socket.set_tcp_nodelay(true)
}
