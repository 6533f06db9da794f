// Preloaded into a node by power.py. In place of syncing a file, it hands the descriptor to the test and waits.

#include <errno.h>
#include <signal.h>
#include <stddef.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

// The disk stops first, so a reply that does not wait for its sync has time to get out.
#define LAST_GASP_MICROSECONDS 50000

static int connect_to_test(void) {
    // The leading zero makes it an abstract name.
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    const char *name = getenv("SYNC_SOCKET");
    if (name == NULL || strlen(name) + 1 >= sizeof address.sun_path) abort();
    strcpy(address.sun_path + 1, name);
    socklen_t length = offsetof(struct sockaddr_un, sun_path) + 1 + strlen(name);

    int test = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
    if (test < 0 || connect(test, (struct sockaddr *)&address, length) != 0) abort();
    return test;
}

static void send_descriptor(int test, int file) {
    _Alignas(struct cmsghdr) char control[CMSG_SPACE(sizeof file)] = {0};
    struct iovec byte = {.iov_base = "?", .iov_len = 1};
    struct msghdr message = {
        .msg_iov = &byte, .msg_iovlen = 1, .msg_control = control, .msg_controllen = sizeof control};
    struct cmsghdr *header = CMSG_FIRSTHDR(&message);
    *header = (struct cmsghdr){.cmsg_len = CMSG_LEN(sizeof file), .cmsg_level = SOL_SOCKET, .cmsg_type = SCM_RIGHTS};
    memcpy(CMSG_DATA(header), &file, sizeof file);
    if (sendmsg(test, &message, MSG_NOSIGNAL) != 1) abort();
}

// Returns once the test has answered. If it hangs up instead, the power is out.
int fsync(int file) {
    int test = connect_to_test();
    send_descriptor(test, file);
    char answer;
    ssize_t received;
    do received = read(test, &answer, 1);
    while (received < 0 && errno == EINTR);
    if (received != 1) {
        usleep(LAST_GASP_MICROSECONDS);
        kill(getpid(), SIGKILL);
        for (;;) pause();
    }
    close(test);
    return 0;
}

int fdatasync(int file) { return fsync(file); }
