"""Takes mail on each PORT:KIND that is given, and notes it as JSON in the file `mails`.

A KIND is `plain`, `starttls` or `smtps`. Any port takes the login `twinlog` with `sésame ouvre`.
There is no recipient called `gone`.
"""

import asyncio
import email
import email.policy
import json
import logging
import ssl
import sys

from aiosmtpd.smtp import SMTP, AuthResult


def note(file, **record):
    with open(file, "a") as notes:
        print(json.dumps(record), file=notes)


def has_tls(server):
    return server.transport.get_extra_info("ssl_object") is not None


def authenticate(server, session, envelope, mechanism, login):
    note("logins", user=login.login.decode(), tls=has_tls(server))
    is_right = (login.login, login.password) == (b"twinlog", "sésame ouvre".encode())
    return AuthResult(success=is_right, handled=False)


class Handler:
    async def handle_RCPT(self, server, session, envelope, address, options):
        if address.startswith("gone@"):
            return "550 no such user"
        envelope.rcpt_tos.append(address)
        return "250 OK"

    async def handle_DATA(self, server, session, envelope):
        message = email.message_from_bytes(envelope.content, policy=email.policy.strict)
        note(
            "mails",
            sender=envelope.mail_from,
            recipients=envelope.rcpt_tos,
            tls=has_tls(server),
            logged_in=bool(session.authenticated),
            headers={name: str(value) for name, value in message.items()},
            body=message.get_content(),
        )
        return "250 OK"


async def listen(port, kind):
    context = None
    if kind != "plain":
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain("mail.pem", "mail.key")

    def session():
        return SMTP(
            Handler(),
            hostname="mail.example.org",
            tls_context=context if kind == "starttls" else None,
            authenticator=authenticate,
            auth_require_tls=False,
        )

    wrapper = context if kind == "smtps" else None
    return await asyncio.get_running_loop().create_server(session, "0.0.0.0", int(port), ssl=wrapper)


async def main():
    logging.disable(logging.CRITICAL)
    servers = [await listen(*argument.split(":")) for argument in sys.argv[1:]]
    open("mails", "a").close()
    await asyncio.gather(*(server.serve_forever() for server in servers))


asyncio.run(main())
