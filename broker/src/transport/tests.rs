use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::*;

async fn listener() -> (Listener, SocketAddr) {
    let socket = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = socket.local_addr().unwrap();
    (Listener::new(socket, Protocol::Grpc, Arc::default(), Budget::new(1 << 30)), address)
}

async fn say(address: SocketAddr, bytes: &[u8]) -> TcpStream {
    let mut client = TcpStream::connect(address).await.unwrap();
    client.write_all(bytes).await.unwrap();
    client
}

async fn closed(client: &mut TcpStream) {
    client.read_to_end(&mut Vec::new()).await.ok();
}

#[tokio::test]
async fn silent_and_stalled_connections_give_way_to_one_that_speaks() {
    let (mut listener, address) = listener().await;
    listener.waiting_max = 2;
    let mut silent = say(address, b"").await;
    let mut stalled = say(address, &[HANDSHAKE, 3]).await;
    let _youngest = say(address, b"").await;
    let speaking = say(address, b"PRI").await;

    let mut stream = listener.accept().await;
    let peer = speaking.local_addr().unwrap();
    assert_eq!(stream.ends(), Ends { peer, local: address, tls: false });
    assert_eq!(stream.read_u8().await.unwrap(), b'P');
    assert_eq!(listener.waiting.len(), 1);
    let both = async { tokio::join!(closed(&mut silent), closed(&mut stalled)) };
    timeout(HANDSHAKE_TIME_MAX / 2, both).await.unwrap();
}

#[tokio::test]
async fn silent_and_stalled_connections_end_in_time() {
    for (bytes, limit) in [(&[][..], SILENCE_MAX), (&[HANDSHAKE, 3], HANDSHAKE_TIME_MAX)] {
        let (listener, address) = listener().await;
        let _client = say(address, bytes).await;
        let (socket, peer) = listener.socket.accept().await.unwrap();
        if !bytes.is_empty() {
            socket.readable().await.unwrap();
        }
        tokio::time::pause();
        let started = tokio::time::Instant::now();
        let account = listener.budget.open(Protocol::Grpc).unwrap();
        let error = greet(socket, peer, listener.tls.clone(), account).await.unwrap_err();
        assert_eq!(error.kind(), io::ErrorKind::TimedOut);
        assert_eq!(started.elapsed().as_secs(), limit.as_secs());
        tokio::time::resume();
    }
}
