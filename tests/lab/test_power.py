def test_a_host_answers_as_soon_as_it_is_on_again(make_lab):
    lab = make_lab(1)
    dial = f"exec 3<>/dev/tcp/{lab['n1'].ssh_ip}/22"
    lab["n1"].power_off()
    last_arp_query_sent = f"ip neigh flush all; timeout 2.1 bash -c '{dial}'"
    assert lab.laptop.sh(last_arp_query_sent, user="root", check=False).returncode
    lab["n1"].power_on()
    assert lab.laptop.sh(dial, check=False).stderr == ""
