<?xml version="1.0" encoding="UTF-8"?>
<!-- An invented machine in hwloc's format: two cores of two threads, and two GPUs behind one root port. -->
<topology version="2.0">
  <object type="Machine" cpuset="0x0000000f">
    <object type="NUMANode" os_index="0" cpuset="0x0000000f" local_memory="17179869184"/>
    <object type="Core" cpuset="0x00000005">
      <object type="PU" os_index="0" cpuset="0x00000001"/>
      <object type="PU" os_index="2" cpuset="0x00000004"/>
    </object>
    <object type="Core" cpuset="0x0000000a">
      <object type="PU" os_index="1" cpuset="0x00000002"/>
      <object type="PU" os_index="3" cpuset="0x00000008"/>
    </object>
    <object type="Bridge">
      <object type="Bridge" pci_busid="0000:00:01.0">
        <object type="PCIDev" pci_busid="0000:01:00.0" pci_type="0302 [10de:1eb8]" pci_link_speed="8">
          <object type="OSDev" name="cuda0"><info name="GPUModel" value="Tesla T4"/></object>
        </object>
        <object type="PCIDev" pci_busid="0000:02:00.0" pci_type="0302 [10de:1eb8]" pci_link_speed="8">
          <object type="OSDev" name="cuda1"><info name="GPUModel" value="Tesla T4"/></object>
        </object>
        <object type="PCIDev" pci_busid="0000:03:00.0" pci_type="0200 [8086:1521]" pci_link_speed="2"/>
      </object>
    </object>
  </object>
</topology>
