//! Listening on both address families with one socket.

use std::{
    io,
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr},
};

use socket2::SockRef;
use tokio::net::{TcpListener, TcpSocket};

const BACKLOG: u32 = 1024;

/// Binds `addr`. `[::]` stands for every address of both families, or of IPv4 on a host without IPv6.
pub fn listen(addr: SocketAddr) -> io::Result<TcpListener> {
    listen_with(addr, ipv6_socket)
}

fn listen_with(mut addr: SocketAddr, ipv6_socket: fn() -> io::Result<TcpSocket>) -> io::Result<TcpListener> {
    let socket = match addr.ip() {
        IpAddr::V4(_) => TcpSocket::new_v4(),
        IpAddr::V6(Ipv6Addr::UNSPECIFIED) => ipv6_socket().or_else(|error| {
            tracing::info!(%error, port = addr.port(), "this host has no IPv6, so only IPv4 is served");
            addr.set_ip(Ipv4Addr::UNSPECIFIED.into());
            TcpSocket::new_v4()
        }),
        IpAddr::V6(_) => ipv6_socket(),
    }?;
    // A restarted operator must get its port while the connections of the last one linger.
    socket.set_reuseaddr(true)?;
    socket.bind(addr)?;
    socket.listen(BACKLOG)
}

/// It takes IPv4 connections too, whatever the host's `net.ipv6.bindv6only` says.
fn ipv6_socket() -> io::Result<TcpSocket> {
    let socket = TcpSocket::new_v6()?;
    SockRef::from(&socket).set_only_v6(false)?;
    Ok(socket)
}

#[cfg(test)]
mod tests {
    use tokio::net::TcpStream;

    use super::*;

    const EVERY_ADDRESS: SocketAddr = SocketAddr::new(IpAddr::V6(Ipv6Addr::UNSPECIFIED), 0);

    async fn is_reached(listener: &TcpListener, ip: impl Into<IpAddr>) -> bool {
        TcpStream::connect((ip.into(), listener.local_addr().unwrap().port())).await.is_ok()
    }

    #[tokio::test]
    async fn one_socket_serves_each_family_that_the_host_has() {
        let listener = listen(EVERY_ADDRESS).unwrap();
        let has_ipv6 = TcpListener::bind((Ipv6Addr::LOCALHOST, 0)).await.is_ok();
        assert!(is_reached(&listener, Ipv4Addr::LOCALHOST).await);
        assert_eq!(is_reached(&listener, Ipv6Addr::LOCALHOST).await, has_ipv6);
    }

    #[tokio::test]
    async fn without_ipv6_only_the_unspecified_address_falls_back() {
        let no_ipv6 = || Err(io::ErrorKind::Unsupported.into());
        let listener = listen_with(EVERY_ADDRESS, no_ipv6).unwrap();
        assert!(is_reached(&listener, Ipv4Addr::LOCALHOST).await);
        assert!(listen_with((Ipv6Addr::LOCALHOST, 0).into(), no_ipv6).is_err());
    }

    #[tokio::test]
    async fn a_port_that_is_taken_for_ipv4_is_an_error() {
        let taken = listen((Ipv4Addr::LOCALHOST, 0).into()).unwrap();
        let error = listen((Ipv6Addr::UNSPECIFIED, taken.local_addr().unwrap().port()).into()).unwrap_err();
        assert_eq!(error.kind(), io::ErrorKind::AddrInUse);
    }
}
