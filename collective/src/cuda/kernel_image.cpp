// The compiled kernel, as bytes for the driver: linking it would tie every program to CUDA.
asm(".pushsection .rodata\n"
    ".balign 16\n"
    ".global limber_kernel_image\n"
    ".hidden limber_kernel_image\n"
    "limber_kernel_image:\n"
    ".incbin \"" LIMBER_KERNEL_IMAGE
    "\"\n"
    ".popsection\n");
